# The demo, with the auxiliary head of depth_head.py added. Run it from the repository root.
extends: demo
heads:
  depth: {type: "examples.depth_head:DepthHead"}
