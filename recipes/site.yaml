# Fine-tunes the demo policy on a custom site. Needs data.world.path, data.world.up and data.landmarks.
extends: demo
start: runs/demo/policy
data: {source: site, world: {type: mesh}, image_size: [128, 48]}
stages:
  sft:
    steps: 1500
    mirror: false  # a mirrored site would be a different scene
    optimiser: {lr: 4.0e-3}
eval: {splits: [seen]}
