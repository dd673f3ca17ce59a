"""The filter rules. Every public function in a file here is a rule; there is nothing to register."""

from fmha_harness import export_rules

__all__ = export_rules(globals())
