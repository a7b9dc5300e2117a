"""Function transforms for mixed trees."""
