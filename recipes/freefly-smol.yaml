# The stages of FreeFly-Thinking on pretrained SmolVLM2 with LoRA, in the built-in city. A full run needs a GPU.
trunk: {name: smolvlm, lora: {rank: 16}}
observation:
  image_size: [256, 256]
  max_instruction_tokens: 128
  max_answer_tokens: 64
  history: 3
  history_spacing: 24
  past_actions: 3
waypoints: {horizon: 3, execute: 3}
heads:
  dual: {}
  grounding: {}
data: {source: city, image_size: [256, 256], stop_distance: 15.5, frames: {along_path: false}}
stages:
  sft:
    epochs: 2
    batch_size: 32
    micro_batch_size: 8
    mirror: true
    optimiser: {lr: 5.0e-4}
  grpo:
    micro_batch_size: 4
    held_out: {}
    optimiser: {lr: 5.0e-5}
eval: {splits: [unseen], protocol: freefly, report_flights: 100}
