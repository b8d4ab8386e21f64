"""One runner for each artifact format."""
