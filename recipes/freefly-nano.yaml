# A small FreeFly-Thinking (dual head, SFT, GRPO), from scratch in the built-in city. Under an hour on a CPU.
trunk: {name: nano, nano: {depth: 3}}
observation:
  image_size: [128, 64]
  max_instruction_tokens: 96
  max_answer_tokens: 48
  history: 3
  history_spacing: 24
  past_actions: 3
waypoints: {horizon: 3, execute: 3}
heads:
  dual: {width: 128}
  grounding: {weight: 2}
data: {source: city, episodes: 4000, cities: 200, stop_distance: 15.5, frames: {along_path: false}}
stages:
  glance:
    objective: sft
    steps: 4400
    history: 0
    batch_size: 32
    micro_batch_size: 16
    mirror: true
    optimiser: {name: muon, lr: 5.0e-3}
  sft:
    steps: 800
    batch_size: 32
    micro_batch_size: 16
    past_gradients: false
    mirror: true
    optimiser: {name: muon, lr: 1.5e-3}
  grpo:
    steps: 240
    batch_size: 32
    # The action distribution has low entropy: with the paper's settings, a group would rarely sample two actions.
    temperature: 1.2
    top_p: 1.0
    rewards:
      # Reward the original action: relabeled turns start early, and cut the corner at a landmark.
      action: {weight: 2, relabelled: false}
      length: {weight: 0.2}
    subset: {model: null}
    held_out: {samples: 1024}
    optimiser: {name: muon, lr: 2.5e-4}
eval: {splits: [unseen], protocol: freefly, report_flights: 100}
machine: {checkpoint_minutes: 2}
