"""Tiers: the cases that `check` tries, as covering arrays over what the kernel takes."""
