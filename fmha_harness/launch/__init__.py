"""Launching: kernels, their processes, and the reading of what they print."""
