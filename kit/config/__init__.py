"""A model's config, translated into one vocabulary."""
