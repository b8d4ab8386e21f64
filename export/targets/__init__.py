"""One subpackage for each artifact format."""
