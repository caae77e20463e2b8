"""Exporting a policy directory to a bundle, which runs without torch."""
