# OpenFlyV2 at the paper's size: Qwen3.5-0.8B and a 0.2B action expert, on OpenFly and VQA.
# Needs data.root: the directory that contains Annotation/ and traj/.
trunk: {name: qwen3.5}
observation: {image_size: [256, 256], history: 4, max_instruction_tokens: 320}
# OpenFly turns in place, so use one waypoint per dataset step, and predict yaw.
waypoints: {spacing: null}
heads:
  flow: {width: 1024, depth: 12, heads: 16, yaw: true, max_committed: 4}
  language: {}
data: {source: openfly}
# For custom VQA data: questions={source: files, splits: {train: FILE, unseen: FILE}}
questions:
  source: city
  city: {episodes: 1000, cities: 100, image_size: [256, 256]}
stages:
  history:
    objective: sft
    epochs: 2
    memory: frames
    prior: gaussian
    batch_size: 64
    micro_batch_size: 4
    optimiser: {lr: 1.0e-4, trunk_lr: 2.0e-5}
  memory:
    objective: sft
    epochs: 3
    memory: events
    prior: motion
    batch_size: 64
    micro_batch_size: 4
    optimiser: {lr: 1.0e-4, trunk_lr: 2.0e-5}
# The default protocol is `openfly`. For the paper's 25 m radius and required stop, set eval.protocol=openflyv2.
eval: {splits: [seen, unseen]}
