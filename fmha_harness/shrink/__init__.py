"""Finds a small case that fails as a large one does."""
