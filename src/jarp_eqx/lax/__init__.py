"""`jax.lax` control flow that carries metadata, and falls back to Python."""

from jarp_eqx.lax._branches import cond, first_true_index, switch
from jarp_eqx.lax._loops import fori_loop, map, scan, while_loop

__all__ = [
    "cond",
    "first_true_index",
    "fori_loop",
    "map",
    "scan",
    "switch",
    "while_loop",
]
