"""Outcomes, the report, tallies and merging."""
