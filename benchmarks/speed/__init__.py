"""Speed benchmarks against transformers, trl and LeRobot.

A row is one benchmark. flyvla ("ours" in `results.json`) and its baseline ("peer") run in separate worker processes,
which alternate after every round.
"""
