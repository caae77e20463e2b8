"""Training objectives: supervised fine-tuning, GRPO and flow-policy RL."""

BUILT_IN = {
    "grpo": "flyvla.stages.grpo.stage:GrpoStage",
    "flow_rl": "flyvla.stages.flow_rl.stage:FlowRlStage",
    "sft": "flyvla.stages.sft:SftStage",
}
