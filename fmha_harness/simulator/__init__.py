"""A GPU for Triton kernels, on a machine that has none. It knows nothing of attention.

`gpu.py` is the entry point. `cuda.py` makes torch look as if it had the GPU, and `driver.py` makes Triton
look so. Triton lowers each kernel to TTIR, which `ir.py` reads and `executor.py` runs with NumPy, for many
programs at once. `memory.py` and `races.py` check each access.
"""
