"""What can be launched: binaries and their dialects, the worker, and C libraries."""
