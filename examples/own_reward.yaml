# GRPO with the reward of own_reward.py added to the paper's four. Run it from the repository root.
extends: freefly-nano
start: runs/freefly-nano/stages/sft
stages:
  glance: null
  sft: null
  grpo:
    rewards:
      route: {function: "examples.own_reward:keeps_to_the_route", weight: 0.5}
