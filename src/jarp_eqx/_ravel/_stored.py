"""What a `Structure` stores: the arrays left out of the vector, and its pickle.

It shares no buffer with any tree, since donating that tree would delete it.

Format 1 is `(static, selected, shapes, dtype names, split_complex, arrays left out)`.
Format 2 adds entry masks, bounds, and which of those arrays were 64-bit JAX arrays.
Format 3 has the bounds by leaf, where format 2 has two whole vectors.
Format 4 is the same as 3. It differs only for a `Builder`.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._constraints._bounds import Bounds
from jarp_eqx._internals import is_tracing
from jarp_eqx._partition._arrays import (
    WIDE_DTYPES,
    gathered,
    is_concrete,
    is_key,
    is_too_wide,
    to_host_array,
    x64_is_on,
)
from jarp_eqx._partition._metadata import Box
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._ravel._bounds import VectorBounds
from jarp_eqx._ravel._kernels import Plan, plan_for
from jarp_eqx._ravel._layout import Layout

# An array, or the bytes of a NumPy array that JAX cannot take as it is.
LeftOut = Array | np.ndarray | np.generic | Box


_compiled_copy = jax.jit(jnp.copy)


def _copy(array: Array) -> Array:
    wide = is_too_wide(array.dtype)  # the copy must not narrow it
    with (
        jax.core.eval_context(),
        jax.enable_x64() if wide else contextlib.nullcontext(),
    ):
        return _compiled_copy(array)


def private_copy(array: Any) -> LeftOut:
    """Protect an array from later changes, and from jit if that would change it."""
    if is_concrete(array):
        return _copy(array)
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.hasobject:
        return array
    try:
        to_host_array(array, "")
    except (TypeError, ValueError):  # text, or too wide: it travels as metadata
        return Box((array.dtype, array.shape, array.tobytes()))
    copy = array.copy()
    if isinstance(copy, np.ndarray):
        copy.flags.writeable = False
    return copy


def unboxed(left_out: LeftOut) -> Any:
    if isinstance(left_out, Box):
        dtype, shape, data = left_out.value
        return np.frombuffer(data, dtype).reshape(shape)
    return left_out


def copies_for_tree(left_out: Sequence[LeftOut]) -> list[Array]:
    """Copies for a new tree. Under jit, the compiler drops those that are needless."""
    copy = jnp.copy if is_tracing() else _copy
    return [copy(x) if isinstance(x, jax.Array) else unboxed(x) for x in left_out]


def require_narrow_arrays(left_out: Sequence[Any], paths: Sequence[str]) -> None:
    """Refuse 64-bit values that a transform would wrap, with those types off."""
    for array, path in zip(left_out, paths, strict=True):
        is_concrete = eqx.is_array(array) and not isinstance(array, jax.core.Tracer)
        if is_concrete and is_too_wide(array.dtype):
            to_host_array(array, path)


def _pickled(left_out: LeftOut) -> tuple[LeftOut, bool]:
    """For a pickle: JAX would narrow its own 64-bit array on opening, unasked."""
    is_wide = (
        is_concrete(left_out) and not is_key(left_out) and left_out.dtype in WIDE_DTYPES
    )
    return (np.asarray(left_out), True) if is_wide else (left_out, False)


def _unpickled(left_out: Any, was_jax: bool) -> LeftOut:
    is_numpy = isinstance(left_out, np.ndarray | np.generic)
    if was_jax and not is_too_wide(left_out.dtype):
        return jnp.asarray(left_out)
    return private_copy(left_out) if is_numpy else left_out


def same_array(a: Any, b: Any) -> bool:
    if a is b or not (eqx.is_array(a) and eqx.is_array(b)):
        return a is b or (type(a) is type(b) and a == b)
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if is_key(a):
        a, b = jax.random.key_data(a), jax.random.key_data(b)
    return gathered(a).tobytes() == gathered(b).tobytes()


FORMAT = 4


def require_known_format(name: str, version: int) -> None:
    if version > FORMAT:
        raise ValueError(
            f"This {name} has format {version}, and this release reads formats up to "
            f"{FORMAT}. Upgrade jarp-eqx."
        )


def to_stored(layout: Layout, left_out: tuple[LeftOut, ...]) -> tuple[object, ...]:
    plan = layout.recorded_plan
    pairs = list(map(_pickled, left_out))
    return (
        *(FORMAT, layout.skeleton, layout.selected, plan.shapes),
        [dtype.name for dtype in plan.dtypes],
        plan.split_complex,
        tuple(array for array, _ in pairs),
        {leaf: entries.mask() for leaf, entries in layout.entries.items()},
        {leaf: bounds.sides for leaf, bounds in layout.bounds.by_leaf.items()},
        [was_jax for _, was_jax in pairs],
    )


def from_stored(version: int, *fields: Any) -> tuple[Layout, list[LeftOut]]:
    require_known_format("Structure", version)
    if version == 1:
        fields = *fields, {}, None, [False] * len(fields[-1])
    static, selected, shapes, names, split_complex, left_out, masks, sides, was_jax = (
        fields
    )
    dtypes = list(map(jnp.dtype, names))
    whole = (masks[i].shape if i in masks else shape for i, shape in enumerate(shapes))
    sources = (np.shape(unboxed(array)) for array in left_out), whole
    array_shapes = tuple(next(sources[flag]) for flag in selected)
    left_out = list(map(_unpickled, left_out, was_jax))
    with jax.enable_x64(x64_is_on() or not WIDE_DTYPES.isdisjoint(dtypes)):
        plan = plan_for(shapes, dtypes, split_complex)
        sides = sides if version > 2 else _sides_by_leaf(sides, plan)
        layout = Layout(
            *(static, array_shapes, selected, plan),
            {leaf: EntryMask(mask) for leaf, mask in masks.items()},
            VectorBounds({leaf: Bounds(*pair) for leaf, pair in sides.items()}, plan),
        )
    return layout, left_out


def _sides_by_leaf(
    vectors: Sequence[np.ndarray] | None, plan: Plan
) -> dict[int, list[np.ndarray]]:
    rows = enumerate(zip(plan.slices, plan.shapes, plan.dtypes, strict=True))
    return {
        leaf: [vector[place].reshape(shape).astype(dtype) for vector in vectors]
        for leaf, (place, shape, dtype) in rows
        if vectors is not None and jnp.issubdtype(dtype, jnp.floating)
    }
