# Flow RL on the openflyv2-nano policy. Under 45 minutes on a CPU.
extends: openflyv2-nano
start: runs/openflyv2-nano/stages/memory
stages:
  history: null
  memory: null
  rl:
    objective: flow_rl
    tasks: 1900
    # Altitude errors accumulate over a long rollout, so start states are perturbed more than the SFT frames.
    starts: {shares: {turn: 0.45, climb: 0.4, stop: 0.15}, perturbed_share: 0.7, displacement: [0, 5, 12, 0.4]}
    # With noise on every channel, heading changes dominate the return and mask altitude changes.
    explores: {turn: [[level], [vertical]], climb: [[vertical]], stop: [[level, stop], [level, vertical, stop]]}
    noise: {level: 0.06, vertical: 0.15, stop: 0.5}
    rewards:
      margin: {weight: 4, enough: 0.35}
      outcome: {weight: 0.5}
      collision: {weight: 3}
      invalid_stop: {weight: 0.5}
      deviation: {weight: 3}
      recovery: {weight: 1}
    held_out: {splits: [val, val_hard], episodes: 120, times: 1}
    optimiser: {name: muon, lr: 3.0e-4}
eval: {splits: [hard, unseen]}
