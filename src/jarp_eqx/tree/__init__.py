"""Work with trees that mix arrays and metadata."""

from jarp_eqx.tree._batches import stack, take, unstack
from jarp_eqx.tree._data import is_data
from jarp_eqx.tree._describe import describe
from jarp_eqx.tree._diff import diff
from jarp_eqx.tree._find import find, mask
from jarp_eqx.tree._partition import combine, partition
from jarp_eqx.tree._select import select, where

__all__ = [
    "combine",
    "describe",
    "diff",
    "find",
    "is_data",
    "mask",
    "partition",
    "select",
    "stack",
    "take",
    "unstack",
    "where",
]
