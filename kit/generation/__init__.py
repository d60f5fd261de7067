"""Generating text over transformers' own decoding loop, with its overhead trimmed."""
