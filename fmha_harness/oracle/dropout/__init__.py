"""Dropout: the kernel chooses its own mask, so the oracle reads it off, and then holds the kernel to it."""
