"""`describe`: what JAX sees in a tree."""

import math
from typing import Any

from jarp_eqx._text import short
from jarp_eqx.tree._data import is_shaped
from jarp_eqx.tree._table import MAX_ROWS, Table
from jarp_eqx.tree._walk import entries, shown, unwrap


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _row(path: str, value: Any) -> tuple[str, ...]:
    if is_shaped(value):
        weak = " (weak)" if getattr(value, "weak_type", False) else ""
        return shown(path), "data", short(value) + weak, f"{_bytes(value):,}"
    return shown(path), "metadata", short(unwrap(value)), ""


def describe(tree: Any, /) -> Table:
    """Tabulate a tree's leaves and static fields, as text or in a notebook as HTML.

    No array is read, so tracers and `jax.ShapeDtypeStruct`s work too. A long table
    is cut, but its totals count every row.

    Examples:
        >>> jarp.tree.describe({"w": jnp.ones((2, 3)), "mode": "fit"})
        path  role      value         bytes
        w     data      float32[2,3]     24
        mode  metadata  'fit'
        total: 1 data (6 elements, 24 bytes), 1 metadata
    """
    found = list(entries(tree))
    arrays = [value for _, value in found if is_shaped(value)]
    elements = sum(math.prod(array.shape) for array in arrays)
    return Table(
        header=("path", "role", "value", "bytes"),
        rows=[_row(*entry) for entry in found[:MAX_ROWS]],
        total_rows=len(found),
        summary=f"total: {len(arrays):,} data ({elements:,} elements, "
        f"{sum(map(_bytes, arrays)):,} bytes), {len(found) - len(arrays):,} metadata",
    )
