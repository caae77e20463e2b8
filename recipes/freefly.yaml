# FreeFly-Thinking at the paper's size and settings: Qwen3-VL-4B, SFT and GRPO, on OpenFly.
# Needs data.root, and annotations.rationales from `flyvla data annotate`.
trunk: {name: qwen3-vl}
observation: {image_size: [448, 256], history: 3, history_spacing: 3, past_actions: 3, max_instruction_tokens: 320}
# OpenFly turns in place, so use one waypoint per dataset step.
# Past frames are one step apart, which limits the pilot to one waypoint per decision, regardless of `execute`.
waypoints: {horizon: 3, spacing: null, execute: 3}
heads:
  dual: {width: 1024}
data: {source: openfly}
stages:
  sft:
    batch_size: 48
    micro_batch_size: 6
    optimiser: {lr: 2.0e-5, warmup: 0.1}
  grpo:
    batch_size: 16  # the paper's 8 x 8 completions, in groups of four
    micro_batch_size: 2
    rewards:
      grounding: {reranker: Qwen/Qwen3-VL-Reranker-2B}
    optimiser: {lr: 2.0e-6, warmup: 0.1}
eval: {splits: [seen, unseen], protocol: freefly, batch_size: 16}
machine: {activation_checkpointing: true, strategy: fsdp}
