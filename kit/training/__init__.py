"""Preparing a model for training, adding adapters, new tokens or a value head, and saving it."""
