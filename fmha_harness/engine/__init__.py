"""The rules engine: a pure function from a case, rules and a context to a decision."""
