"""Load a user's model from its source file and weights."""
