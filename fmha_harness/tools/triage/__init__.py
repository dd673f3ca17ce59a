"""The files that `rules suggest` writes import `traits` from here."""
