"""The attention call: one value that is both run and recorded."""
