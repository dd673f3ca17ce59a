"""The oracle for tensors that a user brings, of which nothing can be assumed."""
