"""Tools over cases or results: plans, the audit, triage, the page and `compare`."""
