"""`describe` and `diff`: what JAX sees in a tree, and where two trees differ."""

import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.core
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._constraints._bounds import find_outside, transform_name
from jarp_eqx._partition._arrays import (
    is_concrete,
    is_deleted,
    is_numeric,
    is_python_number,
    is_shaped,
    is_sparse,
)
from jarp_eqx._paths._diff import differences
from jarp_eqx._paths._parts import (
    Declared,
    Part,
    marked_fields,
    never,
    parts,
    shown,
    subtree,
)
from jarp_eqx._text import HIDDEN, Cell, Table, number, short


def _bytes(array: Array) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _is_readable_scalar(array: Array) -> bool:
    is_abstract = isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct)
    if array.shape or is_abstract or not is_numeric(array.dtype):
        return False
    return not is_deleted(array)


def _constraint(field: Declared, value: PyTree) -> str:
    if field.transform is not None:
        return f" by {transform_name(field.transform)}"
    if field.bounds is None:
        return ""
    if is_concrete(value) and (value.is_deleted() or not value.is_fully_addressable):
        return f" in {field.bounds}"  # reading it would wait for the other processes
    try:
        is_outside = bool(find_outside([(field.bounds, value, "")]))
    except (TypeError, ValueError):  # a tree of other leaves, such as a mask
        return ""
    return f" outside {field.bounds}" if is_outside else f" in {field.bounds}"


def _constraints(all_parts: Sequence[Part], part: Part) -> str:
    holder = all_parts[part.parent].value
    if is_sparse(holder) and part.value is not holder.data:
        return ""
    fields = marked_fields(all_parts, part)
    return "".join(_constraint(declared, part.value) for _, declared in fields)


def value_cell(value: PyTree, note: str = "") -> Cell:
    """An array's type with its value if it is a scalar, or the gist of metadata."""
    text = short(value) + (" (weak)" if getattr(value, "weak_type", False) else "")
    if is_shaped(value) and _is_readable_scalar(value):
        scalar = np.asarray(value)[()]
        return Cell(f"{text} = {number(scalar)}{note}", scalar)
    return Cell(text + note, value if is_python_number(value) else text + note)


def _has_row(all_parts: Sequence[Part], part: Part) -> bool:
    """A hidden field is one row, since the keys inside it are part of its value."""
    return not all_parts[part.parent].is_hidden if part.is_hidden else not part.is_node


def _rows(
    all_parts: Sequence[Part], indices: Sequence[int]
) -> Iterator[tuple[object, ...]]:
    for index in indices:
        part = all_parts[index]
        below = (all_parts[i] for i in subtree(all_parts, index))
        arrays = [x.value for x in below if x.is_array]
        role, size = "metadata", Cell("", None)
        if arrays:
            role = "data, fixed" if part.is_fixed else "data"
            num_bytes = sum(map(_bytes, arrays))
            size = Cell(f"{num_bytes:,}", num_bytes)
        if part.is_hidden:
            value = Cell(HIDDEN, HIDDEN)
        else:
            value = value_cell(part.value, _constraints(all_parts, part))
        yield shown(part.path), role, value, size


def _holds_arrays(all_parts: Sequence[Part], index: int) -> bool:
    return any(all_parts[i].is_array for i in subtree(all_parts, index))


def describe(tree: PyTree, /, *, max_rows: int | None = 50) -> Table:
    """Tabulate a tree's leaves and static fields, as text or in a notebook as HTML.

    It shows the value of each concrete scalar, and marks what is fixed, bounded, or
    outside its bounds. It shows nothing of the value of a `repr=False` field. Tracers
    and `jax.ShapeDtypeStruct`s work too.

    Args:
        tree: Any PyTree.
        max_rows: How many rows to show, or `None` for all. Metadata is left out before
            any array is. The totals count every row, and so does the table's
            `to_dict()`, for pandas.

    Examples:
        >>> jarp.tree.describe({"w": jnp.ones((2, 3)), "mode": "fit"})
        path  role      value         bytes
        w     data      float32[2,3]     24
        mode  metadata  'fit'
        total: 1 data (6 elements, 24 bytes), 1 metadata
    """
    if max_rows is not None and (type(max_rows) is not int or max_rows < 0):
        raise ValueError(
            f"describe: max_rows is a count, or None for all; got {short(max_rows)}."
        )
    all_parts = parts(tree, opens=never, as_written=True)
    indices = [i for i, part in enumerate(all_parts) if _has_row(all_parts, part)]
    arrays_first = sorted(indices, key=lambda i: not _holds_arrays(all_parts, i))
    chosen = sorted(arrays_first[:max_rows])
    arrays = [part.value for part in all_parts if part.is_array]
    num_elements = sum(math.prod(array.shape) for array in arrays)
    num_metadata = sum(not part.is_node for part in all_parts) - len(arrays)
    return Table(
        header=("path", "role", "value", "bytes"),
        read_rows=functools.partial(_rows, all_parts, indices),
        total_rows=len(indices),
        summary=f"total: {len(arrays):,} data ({num_elements:,} elements, "
        f"{sum(map(_bytes, arrays)):,} bytes), {num_metadata:,} metadata",
        limit=len(chosen),
        chosen_rows=_rows(all_parts, chosen),
        hint="; jarp.tree.describe(tree, max_rows=None) shows all",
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
