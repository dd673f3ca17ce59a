"""Finds a function's conventions by experiment, and writes a wrapper that meets the kernel contract."""
