"""Says why a kernel's output is wrong. All but `record` runs beside the kernel, and imports torch."""
