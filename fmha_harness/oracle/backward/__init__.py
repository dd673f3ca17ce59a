"""The oracle for gradients: what is sent back through the kernel, what must come out, and within what."""
