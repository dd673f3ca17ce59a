"""Child processes: starting them, reading their output, and leaving none behind."""
