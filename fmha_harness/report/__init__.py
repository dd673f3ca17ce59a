"""Results, and the ways to store and show them."""
