"""Task-specific example inputs and accuracy gates."""
