"""What can be launched: binaries, Python kernels and C libraries, and the processes that they run in."""
