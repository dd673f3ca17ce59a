"""Which cases to try on a kernel, and shrinking one that fails."""
