"""Passes tensors to JAX's Pallas kernels and back."""

import jax
from jax._src.pallas import hlo_interpreter
from torch.utils.dlpack import from_dlpack

# XLA compiles for each shape.
DECLARED = {"devices": "cpu", "contiguous": True, "differentiable": False, "compiles": True}


def _move_blocks_as_integers():
    """To replace one block of a bf16 array, XLA widens all of it. So a large grid would take many minutes."""
    read, write = hlo_interpreter._dynamic_slice, hlo_interpreter._dynamic_update_slice

    def bits(array):
        return array.view("uint16") if array.dtype.itemsize == 2 else array

    def read_bits(start, shape, array, squeezed):
        return read(start, shape, bits(array), squeezed).view(array.dtype)

    def write_bits(start, shape, array, block, squeezed):
        return write(start, shape, bits(array), bits(block), squeezed).view(array.dtype)

    hlo_interpreter._dynamic_slice, hlo_interpreter._dynamic_update_slice = read_bits, write_bits


_move_blocks_as_integers()


def call(function, *tensors, **options):
    arrays = [None if tensor is None else jax.dlpack.from_dlpack(tensor.contiguous()) for tensor in tensors]
    return jax.tree.map(from_dlpack, jax.block_until_ready(function(*arrays, **options)))
