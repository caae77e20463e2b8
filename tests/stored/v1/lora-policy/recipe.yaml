seed: 0
start: null
trunk:
  name: shape
  frozen: false
  lora:
    rank: 2
    alpha: 32
  random_weights: true
  nano:
    width: 96
    depth: 2
    vision_width: 48
    vision_depth: 0
    head_size: 24
    patch: 8
    vocabulary: 300
    init_scale: 0.06
observation:
  image_size:
  - 32
  - 32
  memory: frames
  events:
    stride: 12.0
    threshold: 0.15
    min_length: 2
    max_length: 4
    count: 8
    tokens: 4
  history: 1
  history_spacing: 12.0
  past_actions: 1
  action_spacing: 3.0
  order: instruction_first
  max_instruction_tokens: 200
  max_answer_tokens: 48
waypoints:
  horizon: 12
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
  accelerator: auto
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
  waypoint:
    type: waypoint
    width: 8
    weight: 1.0
  dual:
    type: dual
    width: 8
    weight: 1.0
    thinking: false
    relabel: 2
data:
  source: city
  episodes: 12
  seed: 0
  image_size:
  - 64
  - 32
  frames:
    spacing: 24.0
    near_spacing: 9.0
    perturbed_share: 0.5
    along_path: false
  cache: runs/data
  cities: 2
  look_alike_share: 0.6
  hard_share: 0.1
  stop_distance: 15.5
questions: null
stages:
  sft:
    objective: sft
    epochs: 1.0
    steps: 20
    batch_size: 8
    micro_batch_size: 16
    neighbours: 1
    pool: 8
    question_share: 0.25
    memory: null
    history: null
    prior: null
    frozen_trunk: false
    refit: false
    past_gradients: true
    feature_gib: 4.0
    mirror: true
    optimiser:
      name: muon
      lr: 0.005
      trunk_lr: null
      weight_decay: 0.01
      warmup: 0.05
      max_grad_norm: 1.0
