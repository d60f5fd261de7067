"""Rotary position embeddings as numbers: their specs, scalings and remappings. Nothing here sees a model."""
