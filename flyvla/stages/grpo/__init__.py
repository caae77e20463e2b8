"""GRPO on the text of a reasoning head's completions (FreeFly-Thinking section 3.4)."""
