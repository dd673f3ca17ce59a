"""The harness's side of a Python kernel or a C library. The side that runs it is in `worker`."""
