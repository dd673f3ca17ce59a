"""Timing of `bench` cases, and the comparison of two runs."""
