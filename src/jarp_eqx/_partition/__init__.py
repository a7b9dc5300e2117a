"""What an array is, what the same metadata is, and the split of a tree into the two."""
