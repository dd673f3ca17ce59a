"""The Python front doors."""
