"""Onboard control of a real aircraft: video capture, MAVLink and setpoint generation. Does not import torch."""
