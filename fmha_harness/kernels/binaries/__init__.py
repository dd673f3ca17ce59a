"""Kernels that are executables and check their own numbers, and the dialects of their flags and output."""
