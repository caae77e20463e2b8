# A larger demo, trained as in OpenFlyV2's Table 1: two fifths of the steps with past frames, and the rest per variant.
# `ablation.py` adds the seed, and the second stage's memory, prior and start policy.
extends: demo
trunk: {nano: {vision_width: 72, vision_depth: 1}}
waypoints: {execute: 4}
data: {episodes: 3000, image_size: [128, 64], stop_distance: 18.5, frames: {along_path: true}}
observation:
  image_size: [128, 64]
  history: 4
  history_spacing: 24  # the spacing of the city's training frames
  events: {count: 6, tokens: 2}
stages:
  sft: {steps: 1200, past_gradients: false, pool: 1, held_out: null}
eval: {splits: [unseen, hard]}
