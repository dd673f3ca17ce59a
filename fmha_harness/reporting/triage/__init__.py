"""From a report's failures to their causes: groups, and the rules that they suggest."""
