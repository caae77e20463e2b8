"""Reasoning data of FreeFly-Thinking (section 3.3): action and rationale labels, and the GRPO subset."""
