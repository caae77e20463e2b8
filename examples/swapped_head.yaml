# A waypoint head replaces the flow head, on the trunk that `make demo` trained.
extends: demo
start: runs/demo/policy
heads:
  flow: null
  grounding: null
  waypoint: {width: 128}
stages:
  sft: {steps: 600, frozen_trunk: true}
