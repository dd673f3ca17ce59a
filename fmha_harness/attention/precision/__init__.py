"""Number formats and what is built on them."""
