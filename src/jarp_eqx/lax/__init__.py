"""`jax.lax` control flow that carries metadata, and falls back to Python."""

from jarp_eqx.lax._branches import cond, first_true_index, switch
from jarp_eqx.lax._loops import fori_loop, while_loop
from jarp_eqx.lax._scan import map, scan

__all__ = [
    "cond",
    "first_true_index",
    "fori_loop",
    "map",
    "scan",
    "switch",
    "while_loop",
]
