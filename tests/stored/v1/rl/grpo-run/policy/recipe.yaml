seed: 0
start: rl-start-policy
trunk:
  name: nano
  frozen: false
  lora: null
  random_weights: false
  nano:
    width: 8
    depth: 1
    vision_width: 8
    vision_depth: 0
    head_size: 8
    patch: 4
    vocabulary: 300
    init_scale: 0.06
observation:
  image_size:
  - 32
  - 16
  memory: frames
  events:
    stride: 12.0
    threshold: 0.15
    min_length: 2
    max_length: 4
    count: 8
    tokens: 4
  history: 0
  history_spacing: 12.0
  past_actions: 0
  action_spacing: 3.0
  order: instruction_first
  max_instruction_tokens: 200
  max_answer_tokens: 80
waypoints:
  horizon: 3
  spacing: 3.0
  execute: 3
annotations:
  rationales: null
  instructions: null
eval:
  splits:
  - unseen
  episodes: 300
  scenes: []
  seed: 0
  head: null
  flow_steps: null
  protocol: openflyv2
  latency: 0
  asynchronous: true
  controls: true
  batch_size: 50
  report_flights: 300
  questions: 300
  judge: null
machine:
  accelerator: cpu
  devices: null
  cpu_processes: 1
  strategy: ddp
  precision: auto
  workers: null
  checkpoint_minutes: 1.0
  activation_checkpointing: false
  loggers: {}
  callbacks: {}
heads:
  flow:
    type: flow
    width: 4
    depth: 1
    heads: 1
    yaw: false
    steps: 1
    source_share: 0.75
    prior: gaussian
    motion:
      classes: 4
      alpha: 0.5
      correction: 0.5
      weight: 0.1
    max_committed: 0
    committed_share: 0.25
    weight: 4.0
  dual:
    type: dual
    width: 4
    weight: 1.0
    thinking: true
    relabel: 2
data:
  source: city
  episodes: 2
  seed: 0
  image_size:
  - 32
  - 16
  frames:
    spacing: 24.0
    near_spacing: 9.0
    perturbed_share: 0.5
    along_path: false
  cache: run/data
  cities: 1
  look_alike_share: 0.6
  hard_share: 0.1
  stop_distance: 15.5
questions: null
stages:
  grpo:
    objective: grpo
    group_size: 4
    temperature: 0.9
    top_p: 0.9
    top_k: 40
    epochs: 1.0
    steps: 4
    batch_size: 2
    micro_batch_size: 1
    beta: 1.0
    waypoint_weight: 0.1
    rewards:
      format: {}
      action: {}
      grounding: {}
      length: {}
    subset:
      size: 10000
      straight_share: 0.4
      model: null
      candidates: null
    held_out: null
    optimiser:
      name: adamw
      lr: 0.001
      trunk_lr: null
      weight_decay: 0.01
      warmup: 0.05
      max_grad_norm: 1.0
