"""The contract of a Python kernel: what it claims, and which cases that admits. No torch here."""
