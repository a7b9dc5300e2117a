"""Choose between trees, leaf by leaf."""

from collections.abc import Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax.typing import ArrayLike

from jarp_eqx.tree._bridge import flatten_in_order
from jarp_eqx.tree._data import flatten, from_numpy
from jarp_eqx.tree._diff import Difference, first_difference
from jarp_eqx.tree._metadata import same
from jarp_eqx.tree._skeleton import same_nodes
from jarp_eqx.tree._walk import leaf_paths, shown

_T = TypeVar("_T")
_ADVICE = "Only arrays can be chosen between: make it an array, or the same in all."


def _choose(conds: Sequence[ArrayLike], trees: Sequence[Any]) -> Any:
    """Choose among `trees`, the last of which is the default."""
    rows, treedefs = zip(*map(flatten, trees), strict=True)
    for tree, treedef in zip(trees[1:], treedefs[1:], strict=True):
        if not same_nodes(treedefs[0], treedef):
            raise ValueError(f"{first_difference(trees[0], tree)}. {_ADVICE}")

    def choose(index: int, leaves: Sequence[Any]) -> Any:
        if any(map(eqx.is_array, leaves)) and all(map(eqx.is_array_like, leaves)):
            try:
                *leaves, result = map(from_numpy, leaves)
                for cond, leaf in reversed(list(zip(conds, leaves, strict=True))):
                    result = jnp.where(cond, leaf, result)
            except (TypeError, ValueError) as error:
                error.add_note(f"At {shown(leaf_paths(trees[0])[index])}.")
                raise
            return result
        for leaf in leaves[1:]:
            if not same(leaves[0], leaf):
                path = leaf_paths(trees[0])[index]
                difference = Difference(path, "metadata", leaves[0], leaf)
                raise ValueError(f"{difference}. {_ADVICE}")
        return leaves[0]

    columns = enumerate(zip(*rows, strict=True))
    in_order = flatten_in_order(trees[0]).spec
    return in_order.unflatten([choose(*column) for column in columns])


def where(cond: ArrayLike, x: _T, y: _T, /) -> _T:
    """Take each array from `x` where `cond` holds, and from `y` elsewhere.

    Metadata passes through. Members of an `equinox.Enumeration` count as arrays.

    Raises:
        ValueError: If structure or metadata differs between `x` and `y`.

    Examples:
        >>> jarp.tree.where(False, ("m", jnp.ones(1)), ("m", jnp.zeros(1)))
        ('m', Array([0.], dtype=float32))
    """
    return _choose([cond], [x, y])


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
    return _choose(conds, [*choices, default])
