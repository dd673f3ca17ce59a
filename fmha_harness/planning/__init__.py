"""What the rules do to the sweeps on any set of GPUs, found without launching anything."""
