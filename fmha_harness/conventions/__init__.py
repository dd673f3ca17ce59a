"""Finds a function's conventions by experiment, and writes a wrapper that meets the kernel contract.

A convention must be a known one, and hold in every experiment. The experiments run the wrapper's own code.
Sizes are left to the kernel's own checks, which the search learns. A crash or a hang is a wrong answer, and
the experiments start again without that one.
"""
