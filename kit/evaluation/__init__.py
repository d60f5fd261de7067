"""Judging a method: documents, losses, comparisons and passkeys."""
