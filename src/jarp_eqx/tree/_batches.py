"""Trees that differ only in their arrays: stack them, index them, choose among them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import (
    AnyArray,
    flatten,
    from_numpy,
    rows_of,
    stack_arrays,
)
from jarp_eqx._partition._optree import flatten_in_order
from jarp_eqx._partition._skeleton import Skeleton, partition, split_leaves
from jarp_eqx._paths._diff import differences, first_difference, match
from jarp_eqx._paths._parts import leaf_paths, shown
from jarp_eqx._text import array_type, described

_T = TypeVar("_T")


def _merge(
    trees: Sequence[_T], on_arrays: Callable[[list[ArrayLike]], object], advice: str
) -> _T:
    """Apply `on_arrays` to the arrays at each path. Errors end with the `advice`."""
    first = trees[0]
    leaves, treedef = flatten(first)
    _, skeleton = split_leaves(leaves, treedef)
    rows, misfits = [leaves], []
    for tree in trees[1:]:
        matched = match(skeleton, tree, eqx.is_array_like)
        if matched is None:
            raise ValueError(f"{first_difference(first, tree)}. {advice}")
        rows.append(matched[0])
        misfits += [(position, tree) for position in matched[1]]
    columns = list(zip(*rows, strict=True))
    # A Python number counts as an array where another tree has one.
    is_data = [
        any(map(eqx.is_array, column)) and all(map(eqx.is_array_like, column))
        for column in columns
    ]
    for position, tree in misfits:
        if not is_data[position]:
            path = leaf_paths(first)[position]
            there = (d for d in differences(first, tree) if d.path.startswith(path))
            raise ValueError(f"{next(there, f'{path} differs')}. {advice}")

    def merged(position: int) -> object:
        if not is_data[position]:
            return leaves[position]
        try:
            return on_arrays(list(map(from_numpy, columns[position])))
        except (TypeError, ValueError) as error:
            place = f"At {shown(leaf_paths(first)[position])}"
            if type(error) in (TypeError, ValueError):
                raise type(error)(f"{place}: {error}") from None
            error.add_note(f"{place}.")
            raise

    _, ordered_treedef = flatten_in_order(first)
    return ordered_treedef.unflatten([merged(i) for i in range(len(columns))])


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
    members = list(trees)
    if not members:
        raise ValueError("stack needs at least one tree, got none.")
    advice = "Only arrays can be stacked: make it an array, or the same in all."
    return _merge(members, stack_arrays, advice)


def _split_batch(tree: PyTree) -> tuple[list[AnyArray], Skeleton, int]:
    """Give the two halves of a batch, and its length."""
    arrays, skeleton = partition(tree)
    if not arrays:
        raise ValueError(f"A batch needs an array, but {described(tree)} has none.")
    for index, array in enumerate(arrays):
        if not array.ndim or array.shape[0] != arrays[0].shape[0]:
            paths = list(compress(leaf_paths(tree), skeleton.roles.is_array))
            arrays_shown = (
                f"{shown(paths[i])} is {array_type(arrays[i])}"
                for i in sorted({0, index})
            )
            raise ValueError(
                f"The arrays of a batch need one leading axis in common, but "
                f"{' and '.join(arrays_shown)}. Make batches with jarp.tree.stack or "
                "vmap."
            )
    return arrays, skeleton, arrays[0].shape[0]


def unstack(tree: _T, /) -> list[_T]:
    """Undo [`stack`][jarp_eqx.tree.stack]: give a tree for each leading index.

    Raises:
        ValueError: If the arrays have unequal leading axes.

    Examples:
        >>> jarp.tree.unstack((jnp.array([1, 2]), "m"))
        [(Array(1, dtype=int32), 'm'), (Array(2, dtype=int32), 'm')]
    """
    arrays, skeleton, _ = _split_batch(tree)
    return list(map(skeleton.fill, zip(*map(rows_of, arrays), strict=True)))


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
    are_integers = positions.size == 0 or positions.dtype.kind in "iu"
    if isinstance(index, tuple) or not are_integers:
        raise TypeError(
            "take needs an int, a slice, or an array of integers or bools for the "
            f"leading axis, got {described(index)}."
        )
    outside = (positions < -length) | (positions >= length)
    if outside.any():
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
    arrays, skeleton, length = _split_batch(tree)
    if isinstance(index, slice):
        return skeleton.fill([array[index] for array in arrays])
    if isinstance(index, jax.core.Tracer):
        return skeleton.fill([_take(from_numpy(x), index) for x in arrays])
    positions = _positions(index, length)
    return skeleton.fill(
        [
            x[positions] if isinstance(x, np.ndarray) else _take(x, positions)
            for x in arrays
        ]
    )


_ADVICE = "Only arrays can be chosen between: make it an array, or the same in all."


def _aligned(cond: ArrayLike, axis: int, ndim: int) -> Array:
    """Give `cond` an array's number of axes, with its own starting at `axis`."""
    before = axis + ndim if axis < 0 else axis
    after = ndim - before - jnp.ndim(cond)
    if min(before, after) < 0:
        raise ValueError(
            f"A condition of shape {jnp.shape(cond)} cannot start at axis {axis} of an "
            f"array with {ndim} axes. Every array needs that axis: stack the trees."
        )
    return jnp.reshape(cond, (1,) * before + jnp.shape(cond) + (1,) * after)


def _first_that_holds(
    conds: Sequence[ArrayLike], axis: int | None, arrays: Sequence[ArrayLike]
) -> ArrayLike:
    """Choose among `arrays`, the last of which is the default."""
    *choices, result = arrays
    for cond, choice in reversed(list(zip(conds, choices, strict=True))):
        if axis is not None:
            cond = _aligned(cond, axis, max(map(jnp.ndim, arrays)))
        result = jnp.where(cond, choice, result)
    return result


def where(cond: ArrayLike, x: _T, y: _T, /, *, axis: int | None = None) -> _T:
    """Take each array from `x` where `cond` holds, and from `y` elsewhere.

    Metadata passes through. Members of an `equinox.Enumeration` count as arrays.

    Args:
        cond: Booleans. They broadcast from the last axis, as in `jnp.where`.
        x: A tree.
        y: A tree of the same form.
        axis: The axis of every array that `cond` is aligned with instead. Use 0 to
            choose between the members of two batches.

    Raises:
        ValueError: If structure or metadata differs between `x` and `y`.

    Examples:
        >>> jarp.tree.where(False, ("m", jnp.ones(1)), ("m", jnp.zeros(1)))
        ('m', Array([0.], dtype=float32))
        >>> first = jnp.array([True, False])
        >>> jarp.tree.where(first, [jnp.ones((2, 2))], [0.0], axis=0)[0].tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """
    return _merge([x, y], functools.partial(_first_that_holds, [cond], axis), _ADVICE)


def select(
    conds: Sequence[ArrayLike],
    choices: Sequence[_T],
    default: _T,
    *,
    axis: int | None = None,
) -> _T:
    """Take each array from the choice whose condition is the first to hold.

    This is [`where`][jarp_eqx.tree.where] for several conditions, with the same `axis`.

    Examples:
        >>> class Sign(eqx.Enumeration):
        ...     minus = "negative"
        ...     zero = "zero"
        ...     plus = "positive"
        >>> x = jnp.array(3.0)
        >>> Sign[jarp.tree.select([x < 0, x > 0], [Sign.minus, Sign.plus], Sign.zero)]
        'positive'
    """
    if len(conds) != len(choices):
        raise ValueError(
            f"select got {len(conds)} conditions and {len(choices)} choices. "
            "Pass one choice for each condition."
        )
    return _merge(
        [*choices, default], functools.partial(_first_that_holds, conds, axis), _ADVICE
    )
