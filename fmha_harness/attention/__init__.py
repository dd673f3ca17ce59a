"""What attention is: its features, its number formats and its recipes."""
