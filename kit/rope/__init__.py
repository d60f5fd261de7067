"""Rotary position embeddings as numbers: specs, scalings and remappings. None sees a model."""
