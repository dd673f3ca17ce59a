"""The runner, and how many launches get through many GPUs with no work lost or repeated."""
