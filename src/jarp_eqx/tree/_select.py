"""Choose between trees, leaf by leaf."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from jarp_eqx.tree._merge import merge

_T = TypeVar("_T")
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
    return merge([x, y], functools.partial(_first_that_holds, [cond], axis), _ADVICE)


def select(conds: Sequence[ArrayLike], choices: Sequence[_T], default: _T) -> _T:
    """Take each array from the choice whose condition is the first to hold.

    This is [`where`][jarp_eqx.tree.where] for several conditions.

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
    return merge(
        [*choices, default], functools.partial(_first_that_holds, conds, None), _ADVICE
    )
