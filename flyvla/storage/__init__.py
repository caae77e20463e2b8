"""File I/O. It imports no torch."""
