# The flow head and the dual head train together on one trunk. eval.head and --head select which one predicts waypoints.
extends: freefly-nano
heads:
  flow: {width: 64, depth: 2, heads: 4, source_share: 0.75, weight: 4}
stages:
  grpo: null  # it would update the trunk without training the flow head
