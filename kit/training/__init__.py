"""Training a model: preparing it, adding adapters, new tokens or a value head, and saving the result."""
