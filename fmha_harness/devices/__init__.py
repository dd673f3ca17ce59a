"""The hardware that a case runs on: detected, or taken from the catalogue."""
