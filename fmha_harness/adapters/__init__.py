"""Other libraries' kernels under our contract. Each file is imported only when its name is asked for."""
