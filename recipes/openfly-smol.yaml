# Pretrained SmolVLM2 with LoRA on OpenFly, with the four past frames of OpenFlyV2's "Base".
# Needs data.root: the directory that contains Annotation/ and traj/.
trunk: {name: smolvlm, lora: {rank: 16}}
observation: {image_size: [256, 256], history: 4, max_instruction_tokens: 320}
# OpenFly turns in place, so use one waypoint per dataset step, and predict yaw.
waypoints: {spacing: null}
heads:
  flow: {yaw: true}
data: {source: openfly}
stages:
  sft:
    epochs: 2
    batch_size: 32
    micro_batch_size: 8
    optimiser: {lr: 3.0e-4}
eval: {splits: [seen, unseen]}
