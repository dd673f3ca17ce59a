"""Waivers: known faults, written in TOML with a link and an expiry date, that become rules."""
