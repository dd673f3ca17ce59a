"""The files that `init --kernel` and `rules new` write into a project."""
