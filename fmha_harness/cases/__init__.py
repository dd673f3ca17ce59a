"""Cases: immutable descriptions of one attention problem, and their flags and ids."""
