"""The rule mechanism, and waiver files as rules."""
