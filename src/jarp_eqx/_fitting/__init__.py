"""Fits, and their standard errors."""
