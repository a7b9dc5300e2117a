"""Work with trees that mix arrays and metadata."""

from jarp_eqx._partition._arrays import is_data
from jarp_eqx.tree._batches import select, stack, take, unstack, where
from jarp_eqx.tree._choosing import find, label, mask
from jarp_eqx.tree._describe import describe, diff
from jarp_eqx.tree._partition import combine, partition

__all__ = [
    "combine",
    "describe",
    "diff",
    "find",
    "is_data",
    "label",
    "mask",
    "partition",
    "select",
    "stack",
    "take",
    "unstack",
    "where",
]
