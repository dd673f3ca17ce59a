"""Getting many launches through many GPUs and machines, with no work lost or repeated."""
