"""The names of a vector's entries, and the tables that a `Structure` shows."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from jarp_eqx._ravel._layout import Layout
from jarp_eqx._ravel._plan import Vector
from jarp_eqx._text import described, number
from jarp_eqx.tree._table import MAX_ROWS, Table
from jarp_eqx.tree._walk import shown

_MAX_ENTRY_ROWS = 1000


def entry_names(layout: Layout) -> Iterator[str]:
    rows = zip(layout.paths, layout.shapes, layout.plan.is_split, strict=True)
    for leaf, (path, shape, is_split) in enumerate(rows):
        indices = np.ndindex(shape)
        if entries := layout.entries.get(leaf):
            indices = zip(*np.unravel_index(entries.indices, shape), strict=True)
        for index in indices:
            name = f"{path}[{','.join(map(str, index))}]" if shape else path
            yield from (f"{name}.real", f"{name}.imag") if is_split else (name,)


def entry_name(layout: Layout, position: int) -> str:
    return shown(next(itertools.islice(entry_names(layout), position, None)))


def leaf_table(layout: Layout) -> Table:
    plan = layout.plan
    rows = zip(layout.paths, plan.dtypes, layout.shapes, plan.slices, strict=True)
    return Table(
        header=("path", "dtype", "shape", "slice"),
        rows=[
            (
                shown(path),
                str(dtype),
                f"part of {shape}" if leaf in layout.entries else str(shape),
                f"{part.start}:{part.stop}",
            )
            for leaf, (path, dtype, shape, part) in enumerate(
                itertools.islice(rows, MAX_ROWS)
            )
        ],
        total_rows=len(plan.shapes),
        summary=f"Structure: {plan.size:,} {plan.dtype} entries; "
        f"arrays left out: {layout.selected.count(False):,}",
    )


def entry_table(layout: Layout, columns: Mapping[str, Vector]) -> Table:
    size, cells = layout.plan.size, []
    for name, column in columns.items():
        if np.shape(column) != (size,):
            raise ValueError(
                f"The column {name!r} needs one value for each of the {size} entries, "
                f"got {described(column)}. For a tree, pass structure.ravel(tree)."
            )
        cells.append(map(number, np.asarray(column)))
    rows = zip(map(shown, entry_names(layout)), *cells, strict=True)
    return Table(
        header=("name", *columns),
        rows=list(itertools.islice(rows, _MAX_ENTRY_ROWS)),
        total_rows=size,
        num_numeric=len(columns),
    )
