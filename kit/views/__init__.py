"""Figures and widgets. They take arrays, frames and callbacks, and never a model."""
