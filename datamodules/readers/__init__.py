"""Readers of recorded data. Each yields episodes in flyvla's coordinate frame, and the issues that it finds."""
