"""A tree's values by name, for any file format."""
