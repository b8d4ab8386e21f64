"""File, process, stream, timing and thread utilities."""
