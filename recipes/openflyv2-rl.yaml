# Flow RL on the openflyv2 policy: the paper's third stage.
# Needs data.root, and data.worlds for at least one training scene.
extends: openflyv2
start: runs/openflyv2/stages/memory
stages:
  history: null
  memory: null
  rl:
    objective: flow_rl
    tasks: 4000
    group_size: 4
    micro_batch_size: 32
