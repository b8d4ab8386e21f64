"""Compare saved artifacts with PyTorch, and locate failures."""
