"""Image decoding, encoding, preprocessing and geometry."""
