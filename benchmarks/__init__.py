"""Benchmarks. Each has a target in the Makefile."""
