"""Pickles name `Box` here."""

from jarp_eqx._core._metadata import Box

__all__ = ["Box"]
