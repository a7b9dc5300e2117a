"""Bounds, the maps that keep them, and the check of a start."""
