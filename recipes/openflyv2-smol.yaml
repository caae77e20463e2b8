# The stages of OpenFlyV2 on pretrained SmolVLM2 with LoRA, in the built-in city. A full run needs a GPU.
extends: openflyv2
trunk: {name: smolvlm, lora: {rank: 16}}
observation: {history_spacing: 24, max_instruction_tokens: 128}
waypoints: {spacing: 3}
heads:
  flow: {width: 256, depth: 4, heads: 4, yaw: false}
  grounding: {answers: true}
data: {source: city, image_size: [256, 256]}
questions: {city: null}
stages:
  history: {batch_size: 32, micro_batch_size: 8, mirror: true, optimiser: {lr: 3.0e-4, trunk_lr: null}}
  memory: {batch_size: 32, micro_batch_size: 8, mirror: true, optimiser: {lr: 3.0e-4, trunk_lr: null}}
eval: {splits: [unseen]}
