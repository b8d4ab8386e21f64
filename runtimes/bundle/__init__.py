"""A bundle's manifest and check tensors."""
