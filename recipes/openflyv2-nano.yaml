# A small OpenFlyV2 (event memory, motion prior, VQA), from scratch in the built-in city. Under an hour on a CPU.
trunk: {name: nano, nano: {depth: 3}}
observation:
  image_size: [128, 64]
  max_instruction_tokens: 128
  max_answer_tokens: 32
  history: 1
  history_spacing: 24
  events: {count: 6, tokens: 2}
heads:
  flow: {width: 64, depth: 2, heads: 4, source_share: 0.75, max_committed: 3, committed_share: 0.15, weight: 4}
  grounding: {answers: true, weight: 0.7}
  language: {}
data: {source: city, episodes: 6000, cities: 300, hard_share: 0.2}
questions:
  source: city
  mix: {colour: 2, description: 1, distance: 1, spatial: 7, grounding: 4}
stages:
  history:
    objective: sft
    steps: 2000
    memory: frames
    prior: gaussian
    batch_size: 48
    question_share: 0.3334
    micro_batch_size: 16
    past_gradients: false
    mirror: true
    optimiser: {name: muon, lr: 5.0e-3}
  memory:
    objective: sft
    steps: 4700
    memory: events
    prior: motion
    batch_size: 48
    question_share: 0.3334
    micro_batch_size: 16
    past_gradients: false
    mirror: true
    optimiser: {name: muon, lr: 4.0e-3}
eval: {splits: [unseen]}
machine: {checkpoint_minutes: 2}
