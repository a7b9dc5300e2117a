"""Batches: trees whose arrays all have one more leading axis."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jarp_eqx._text import array_type, described
from jarp_eqx.tree._data import AnyArray, from_numpy
from jarp_eqx.tree._merge import merge
from jarp_eqx.tree._partition import Static, partition
from jarp_eqx.tree._walk import leaf_paths, shown

_T = TypeVar("_T")

# Compiling takes milliseconds for each operand and result, so programs stay this small.
MAX_FUSED = 32

_stack = jax.jit(jnp.stack)
_concatenate = jax.jit(jnp.concatenate)


def _groups(items: Sequence[_T]) -> list[Sequence[_T]]:
    return [items[i : i + MAX_FUSED] for i in range(0, len(items), MAX_FUSED)]


def stack_arrays(arrays: Sequence[ArrayLike]) -> Array:
    """`jnp.stack`, for any number of arrays."""
    shapes = list(map(np.shape, arrays))
    if len(set(shapes)) > 1:
        other = next(i for i, shape in enumerate(shapes) if shape != shapes[0])
        raise ValueError(
            f"the shape is {shapes[0]} in member 0, but {shapes[other]} in member "
            f"{other}. Pad them to one shape."
        )
    stacks = list(map(_stack, _groups(arrays)))
    while len(stacks) > 1:
        stacks = list(map(_concatenate, _groups(stacks)))
    return stacks[0]


def stack(trees: Iterable[_T], /) -> _T:
    """Make one tree whose arrays have a new leading axis over `trees`.

    Metadata passes through. The result is ready for `vmap`, or as the `xs` of
    [`scan`][jarp_eqx.lax.scan].

    Raises:
        ValueError: If structure, shapes or metadata differ between the trees.

    Examples:
        >>> jarp.tree.stack([(jnp.int32(1), "m"), (jnp.int32(2), "m")])
        (Array([1, 2], dtype=int32), 'm')
    """
    if isinstance(trees, Mapping | str) or not isinstance(trees, Iterable):
        raise TypeError(f"stack takes a list of trees, got {described(trees)}.")
    if not (members := list(trees)):
        raise ValueError("stack needs at least one tree, got none.")
    advice = "Only arrays can be stacked: make it an array, or the same in all."
    return merge(members, stack_arrays, advice)


def _split_batch(tree: PyTree) -> tuple[list[AnyArray], Static, int]:
    """Give the two halves of a batch, and its length."""
    arrays, static = partition(tree)
    if not arrays:
        raise ValueError(f"A batch needs an array, but {described(tree)} has none.")
    for index, array in enumerate(arrays):
        if not array.ndim or array.shape[0] != arrays[0].shape[0]:
            paths = list(compress(leaf_paths(tree), static.skeleton.roles.is_array))
            found = (
                f"{shown(paths[i])} is {array_type(arrays[i])}"
                for i in sorted({0, index})
            )
            raise ValueError(
                f"The arrays of a batch need one leading axis in common, but "
                f"{' and '.join(found)}. Make batches with jarp.tree.stack or vmap."
            )
    return arrays, static, arrays[0].shape[0]


@functools.partial(jax.jit, static_argnums=2)
def _some_rows(array: Array, start: int, count: int) -> Sequence[Array]:
    return jnp.unstack(jax.lax.dynamic_slice_in_dim(array, start, count))


def rows_of(array: AnyArray) -> list[AnyArray]:
    """`list(array)`, with one program however long it is."""
    if isinstance(array, np.ndarray):
        return list(array)
    rows, count = [], min(len(array), MAX_FUSED)
    while len(rows) < len(array):
        start = min(len(rows), len(array) - count)  # the last group overlaps
        rows[start:] = _some_rows(array, start, count)
    return rows


def unstack(tree: _T, /) -> list[_T]:
    """Undo [`stack`][jarp_eqx.tree.stack]: give a tree for each leading index.

    Raises:
        ValueError: If the arrays have unequal leading axes.

    Examples:
        >>> jarp.tree.unstack((jnp.array([1, 2]), "m"))
        [(Array(1, dtype=int32), 'm'), (Array(2, dtype=int32), 'm')]
    """
    arrays, static, _ = _split_batch(tree)
    return list(map(static.skeleton.fill, zip(*map(rows_of, arrays), strict=True)))


@jax.jit
def _take(array: Array, index: ArrayLike) -> Array:
    return array[index]


def _positions(index: ArrayLike | Sequence[int], length: int) -> np.ndarray:
    """Check a concrete index, which JAX would clamp into range."""
    positions = np.asarray(index)
    if positions.dtype == np.bool_ and positions.ndim:
        if positions.shape != (length,):
            raise IndexError(
                f"A mask of shape {positions.shape} does not fit a batch of {length}."
            )
        return np.flatnonzero(positions).astype(np.int32)
    if isinstance(index, tuple) or (
        positions.size and positions.dtype.kind not in "iu"
    ):
        raise TypeError(
            "take needs an int, a slice, or an array of integers or bools for the "
            f"leading axis, got {described(index)}."
        )
    if (outside := (positions < -length) | (positions >= length)).any():
        raise IndexError(
            f"The index {positions[outside][0]} is out of range for a batch of "
            f"{length}."
        )
    return positions.astype(np.int32)


def take(tree: _T, index: ArrayLike | slice | Sequence[int], /) -> _T:
    """Index the leading axis of every array in a batch.

    Args:
        tree: A batch, as from [`stack`][jarp_eqx.tree.stack].
        index: An int, a slice, an index array or a concrete mask. A traced index is
            clamped into range, as anywhere in JAX.

    Raises:
        IndexError: If a concrete index is out of range.

    Examples:
        >>> jarp.tree.take((jnp.array([4, 5, 6]), "m"), [2, 0])
        (Array([6, 4], dtype=int32), 'm')
    """
    arrays, static, length = _split_batch(tree)
    if isinstance(index, slice):
        return static.skeleton.fill([array[index] for array in arrays])
    if isinstance(index, jax.core.Tracer):
        return static.skeleton.fill([_take(from_numpy(x), index) for x in arrays])
    positions = _positions(index, length)
    return static.skeleton.fill(
        [
            x[positions] if isinstance(x, np.ndarray) else _take(x, positions)
            for x in arrays
        ]
    )
