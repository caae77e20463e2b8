# The demo, with the head of arc_head.py replacing the flow head. Run it from the repository root.
extends: demo
heads:
  flow: null
  arc: {type: "examples.arc_head:ArcHead"}
