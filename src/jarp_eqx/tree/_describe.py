"""`describe`: what JAX sees in a tree."""

import math
from collections.abc import Sequence

import jax
import jax.core
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._text import number, short
from jarp_eqx.tree._data import is_deleted, is_numeric, is_shaped
from jarp_eqx.tree._declared import Declared
from jarp_eqx.tree._parts import marked_fields, parts
from jarp_eqx.tree._table import MAX_ROWS, Table
from jarp_eqx.tree._walk import leaves_and_static_values, shown, unwrap


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _is_readable_scalar(array: Array) -> bool:
    is_abstract = isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct)
    if array.shape or is_abstract or not is_numeric(array.dtype):
        return False
    return not is_deleted(array)


def _row(path: str, value: PyTree, fields: Sequence[Declared]) -> tuple[str, ...]:
    bounds = "".join(f" in {field.bounds}" for field in fields if field.bounds)
    if not is_shaped(value):
        return shown(path), "metadata", short(unwrap(value)) + bounds, ""
    role = "data" if all(field.trainable for field in fields) else "data, fixed"
    text = short(value) + (" (weak)" if getattr(value, "weak_type", False) else "")
    if _is_readable_scalar(value):
        text += f" = {number(np.asarray(value)[()])}"
    return shown(path), role, text + bounds, f"{_bytes(value):,}"


def describe(tree: PyTree, /) -> Table:
    """Tabulate a tree's leaves and static fields, as text or in a notebook as HTML.

    It shows the value of each concrete scalar, and marks what is fixed or bounded.
    Tracers and `jax.ShapeDtypeStruct`s work too. A long table is cut, but its totals
    count every row.

    Examples:
        >>> jarp.tree.describe({"w": jnp.ones((2, 3)), "mode": "fit"})
        path  role      value         bytes
        w     data      float32[2,3]     24
        mode  metadata  'fit'
        total: 1 data (6 elements, 24 bytes), 1 metadata
    """
    found, every = list(leaves_and_static_values(tree)), parts(tree)
    by_path = {part.path: part for part in every}

    def row(path: str, value: PyTree) -> tuple[str, ...]:
        above = marked_fields(every, by_path.get(path, every[0]))
        return _row(path, value, [declared for _, declared in above])

    arrays = [value for _, value in found if is_shaped(value)]
    elements = sum(math.prod(array.shape) for array in arrays)
    return Table(
        header=("path", "role", "value", "bytes"),
        rows=[row(*entry) for entry in found[:MAX_ROWS]],
        total_rows=len(found),
        summary=f"total: {len(arrays):,} data ({elements:,} elements, "
        f"{sum(map(_bytes, arrays)):,} bytes), {len(found) - len(arrays):,} metadata",
    )
