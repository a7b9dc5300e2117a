"""`describe` and `diff`: what JAX sees in a tree, and where two trees differ."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.core
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import (
    is_concrete,
    is_deleted,
    is_numeric,
    is_python_number,
    is_shaped,
)
from jarp_eqx._core._bounds import find_outside, transform_name
from jarp_eqx._core._diff import differences
from jarp_eqx._core._paths import (
    Declared,
    Part,
    marked_fields,
    never,
    parts,
    shown,
)
from jarp_eqx._text import Cell, Table, number, short


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _is_readable_scalar(array: Array) -> bool:
    is_abstract = isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct)
    if array.shape or is_abstract or not is_numeric(array.dtype):
        return False
    return not is_deleted(array)


def _constraint(field: Declared, value: PyTree) -> str:
    if field.bounds is None:
        return (
            "" if field.transform is None else f" by {transform_name(field.transform)}"
        )
    is_outside = False
    # Reading an array that spans processes would wait for the others.
    if not is_concrete(value) or (
        value.is_fully_addressable and not value.is_deleted()
    ):
        with contextlib.suppress(TypeError, ValueError):  # a mask, say, in its place
            is_outside = bool(find_outside([(field.bounds, value, "")]))
    return f" {'outside' if is_outside else 'in'} {field.bounds}"


def value_cell(value: PyTree, note: str = "") -> Cell:
    """An array's type with its value if it is a scalar, or the gist of metadata."""
    text = short(value) + (" (weak)" if getattr(value, "weak_type", False) else "")
    if is_shaped(value) and _is_readable_scalar(value):
        scalar = np.asarray(value)[()]
        return Cell(f"{text} = {number(scalar)}{note}", scalar)
    return Cell(text + note, value if is_python_number(value) else text + note)


def _rows(found: Sequence[Part]) -> Iterator[tuple[object, ...]]:
    for part in found:
        if part.is_node:
            continue
        fields = [declared for _, declared in marked_fields(found, part)]
        note = "".join(_constraint(field, part.value) for field in fields)
        role, size = "metadata", Cell("", None)
        if part.is_leaf and is_shaped(part.value):
            role = "data" if all(field.trainable for field in fields) else "data, fixed"
            size = Cell(f"{_bytes(part.value):,}", _bytes(part.value))
        yield shown(part.path), role, value_cell(part.value, note), size


def describe(tree: PyTree, /) -> Table:
    """Tabulate a tree's leaves and static fields, as text or in a notebook as HTML.

    It shows the value of each concrete scalar, and marks what is fixed, bounded, or
    outside its bounds. Tracers and `jax.ShapeDtypeStruct`s work too. A long table is
    cut, but its totals count every row, and so does its `to_dict()`, for pandas.

    Examples:
        >>> jarp.tree.describe({"w": jnp.ones((2, 3)), "mode": "fit"})
        path  role      value         bytes
        w     data      float32[2,3]     24
        mode  metadata  'fit'
        total: 1 data (6 elements, 24 bytes), 1 metadata
    """
    every = parts(tree, opens=never, as_written=True)
    found = [part for part in every if not part.is_node]
    arrays = [part.value for part in found if part.is_leaf and is_shaped(part.value)]
    elements = sum(math.prod(array.shape) for array in arrays)
    return Table(
        header=("path", "role", "value", "bytes"),
        read_rows=functools.partial(_rows, every),
        total_rows=len(found),
        summary=f"total: {len(arrays):,} data ({elements:,} elements, "
        f"{sum(map(_bytes, arrays)):,} bytes), {len(found) - len(arrays):,} metadata",
    )


def diff(a: PyTree, b: PyTree, /) -> list[str]:
    """List, by path, the differences that would make `filter_jit` trace again.

    Those are structure, shape, dtype, weak type and metadata. The list is empty
    when only the values in the arrays differ.

    Examples:
        >>> a = {"x": jnp.zeros(2), "k": 1}
        >>> for line in jarp.tree.diff(a, {"x": jnp.ones(3), "k": 1.0}):
        ...     print(line)
        x: shape differs, (2,) vs (3,)
        k: metadata differs, 1 vs 1.0
    """
    return list(map(str, differences(a, b)))
