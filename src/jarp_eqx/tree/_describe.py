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


def describe(tree: Any, /, *, max_rows: int | None = MAX_ROWS) -> Table:
    """Tabulate a tree's leaves and static fields, as text or in a notebook as HTML.

    No array is read, so tracers and `jax.ShapeDtypeStruct`s work too.

    Args:
        tree: Any PyTree.
        max_rows: How many rows to show, or `None` for all. The totals count them all.

    Examples:
        >>> jarp.tree.describe({"w": jnp.ones((2, 3)), "mode": "fit"})
        path  role      value         bytes
        w     data      float32[2,3]     24
        mode  metadata  'fit'
        total: 1 data (6 elements, 24 bytes), 1 metadata
    """
    if max_rows is not None and (not isinstance(max_rows, int) or max_rows < 0):
        raise ValueError(f"max_rows={max_rows!r} is not valid; use a count or None.")
    found = list(entries(tree))
    arrays = [value for _, value in found if is_shaped(value)]
    elements = sum(math.prod(array.shape) for array in arrays)
    return Table(
        header=("path", "role", "value", "bytes"),
        rows=[_row(*entry) for entry in found[:max_rows]],
        total_rows=len(found),
        summary=f"total: {len(arrays):,} data ({elements:,} elements, "
        f"{sum(map(_bytes, arrays)):,} bytes), {len(found) - len(arrays):,} metadata",
    )
