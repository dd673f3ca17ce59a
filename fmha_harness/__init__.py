"""A test harness for fused attention kernels."""
