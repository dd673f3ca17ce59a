"""Timing a verified case."""
