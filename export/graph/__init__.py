"""Graph capture and target-independent passes."""
