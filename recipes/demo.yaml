# A small navigation policy for the built-in city. Trains in minutes on a CPU.
# For a fixed training time, more steps help more than a vision layer or a taller image.
trunk: {name: nano, nano: {vision_width: 48, vision_depth: 0}}
observation: {image_size: [128, 48], max_instruction_tokens: 128}
waypoints: {execute: 3}
heads:
  flow: {width: 64, depth: 2, heads: 4, source_share: 0.75, weight: 4}
  grounding: {}
# Most failures are a stop or a turn that is off by a few meters.
data: {source: city, episodes: 2600, image_size: [128, 48], stop_distance: 15.5, frames: {along_path: false}}
stages:
  sft:
    steps: 4800
    batch_size: 32
    micro_batch_size: 16  # one micro-batch per process
    pool: 8
    mirror: true
    optimiser: {name: muon, lr: 5.0e-3}
eval: {splits: [unseen]}
machine: {cpu_processes: 2, checkpoint_minutes: 1}
