"""Reinforcement learning of the flow expert, by flying (OpenFlyV2 section 4.5)."""
