"""Finds a function's conventions by experiment, and writes a wrapper that meets the kernel contract.

A convention must be a known one, and hold in every experiment. The experiments run the wrapper's own code.
Only an exception sets a limit. An accident, such as an IndexError, sets only a limit that kernels commonly
leave unsaid: a type, one head size, no groups, equal lengths, multiples of a tile, no empty sequence,
contiguous tensors. A crash or a hang is a wrong answer, and the experiments start again without that one.
"""
