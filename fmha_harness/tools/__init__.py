"""Only `triage.traits`, which users' rule files import from here."""
