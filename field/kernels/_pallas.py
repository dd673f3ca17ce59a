"""Passes tensors to JAX's Pallas kernels and back."""

import jax
from torch.utils.dlpack import from_dlpack

# XLA compiles for each shape.
DECLARED = {"devices": "cpu", "contiguous": True, "differentiable": False, "compiles": True}


def call(function, *tensors, **options):
    arrays = [None if tensor is None else jax.dlpack.from_dlpack(tensor.contiguous()) for tensor in tensors]
    return jax.tree.map(from_dlpack, jax.block_until_ready(function(*arrays, **options)))
