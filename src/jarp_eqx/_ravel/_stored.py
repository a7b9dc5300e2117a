"""What a pickle holds of a `Structure`.

Format 1 is `(static, selected, shapes, dtype names, split_complex, kept arrays)`.
Format 2 adds entry masks, bounds, and which kept arrays were 64-bit JAX arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jarp_eqx._ravel._entries import EntryMask
from jarp_eqx._ravel._kept import LeftOut, _pickled, _unpickled, unboxed
from jarp_eqx._ravel._layout import Layout
from jarp_eqx._ravel._limits import VectorBounds
from jarp_eqx._ravel._plan import plan_for
from jarp_eqx.tree._data import WIDE_DTYPES, x64_is_on

FORMAT = 2


def to_stored(layout: Layout, left_out: tuple[LeftOut, ...]) -> tuple[object, ...]:
    plan, limits = layout.recorded_plan, layout.limits
    pairs = list(map(_pickled, left_out))
    return (
        *(FORMAT, layout.static, layout.selected, plan.shapes),
        [dtype.name for dtype in plan.dtypes],
        plan.split_complex,
        tuple(array for array, _ in pairs),
        {leaf: entries.mask() for leaf, entries in layout.entries.items()},
        limits and (limits.lower, limits.upper),
        [was_jax for _, was_jax in pairs],
    )


def from_stored(version: int, *fields: Any) -> tuple[Layout, list[LeftOut]]:
    if version > FORMAT:
        raise ValueError(
            f"This Structure has format {version}, and this release reads formats up "
            f"to {FORMAT}. Upgrade jarp-eqx."
        )
    if version == 1:
        fields = *fields, {}, None, [False] * len(fields[-1])
    static, selected, shapes, names, split_complex, left_out, masks, limits, was_jax = (
        fields
    )
    dtypes = list(map(jnp.dtype, names))
    whole = (masks[i].shape if i in masks else shape for i, shape in enumerate(shapes))
    sources = (np.shape(unboxed(array)) for array in left_out), whole
    array_shapes = tuple(next(sources[flag]) for flag in selected)
    left_out = list(map(_unpickled, left_out, was_jax))
    with jax.enable_x64(x64_is_on() or not WIDE_DTYPES.isdisjoint(dtypes)):
        layout = Layout(
            *(static, array_shapes, selected, plan_for(shapes, dtypes, split_complex)),
            {leaf: EntryMask(mask) for leaf, mask in masks.items()},
            limits and VectorBounds(*limits),
        )
    return layout, left_out
