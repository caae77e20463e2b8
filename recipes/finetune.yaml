# Fine-tunes a policy on your flight logs. Needs data.root; `start` defaults to the demo policy.
start: runs/demo/policy
inherit: true
data: {source: flights}
stages:
  sft:
    epochs: 20
    batch_size: 16
    micro_batch_size: 8
    held_out: {times: 10, keep_best: val/loss}
eval: {splits: [unseen]}
machine: {checkpoint_minutes: 2}
