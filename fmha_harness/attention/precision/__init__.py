"""How low-precision inputs are made: quantizers, training recipes and mixed-precision levels."""
