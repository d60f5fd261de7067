"""Undoable changes to one loaded model."""
