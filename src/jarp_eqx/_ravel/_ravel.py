"""`ravel`: from a tree to its vector and its `Structure`."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._ravel._entries import EntryMask
from jarp_eqx._ravel._join import (
    attribute_of_each,
    from_host,
    is_on_device,
    join_leaves,
)
from jarp_eqx._ravel._kept import private_copy
from jarp_eqx._ravel._layout import Layout
from jarp_eqx._ravel._limits import vector_bounds
from jarp_eqx._ravel._plan import plan_for
from jarp_eqx._ravel._selection import Choice, accepts, is_predicate, select_leaves
from jarp_eqx._ravel._structure import Structure, assemble
from jarp_eqx.tree._bounds import BoundsLike
from jarp_eqx.tree._bridge import Flat, flatten_in_order
from jarp_eqx.tree._data import WIDE_DTYPES, is_numeric, refuse_masked
from jarp_eqx.tree._declared import fixes_or_bounds
from jarp_eqx.tree._partition import partition_flat
from jarp_eqx.tree._parts import Part, leaf_parts, parts
from jarp_eqx.tree._walk import leaf_paths, shown

_T = TypeVar("_T")


def ravel(
    tree: _T,
    /,
    *,
    select: str | Sequence[str] | Callable[[PyTree], object] | PyTree = eqx.is_array,
    bounds: Mapping[str, BoundsLike | None] | None = None,
    split_complex: bool = False,
) -> tuple[jax.Array, Structure[_T]]:
    """Put the arrays of a mixed tree into one flat vector.

    Args:
        tree: Any PyTree.
        select: What goes in. It is a pattern or a list of them, as in
            [`find`][jarp_eqx.tree.find]; a dict from patterns to bools, or to concrete
            bool arrays that choose entries; a prefix tree of those; or a predicate on
            leaves. By default it is every numeric or bool array that is not
            `trainable=False`. What is left out, and typed PRNG keys always, stays in
            the structure.
        bounds: `(lower, upper)` by pattern, in place of what the fields declare.
        split_complex: Whether to write each complex entry as its real part followed
            by its imaginary part, for solvers that take only real vectors.

    Returns:
        The leaves in JAX's order, at their promoted dtype; and the
            [`Structure`][jarp_eqx.Structure] that maps between vectors and trees.

    Raises:
        ValueError: If the vector's dtype cannot hold an integer exactly, or a
            pattern matches nothing.

    Examples:
        >>> flat, structure = jarp.ravel({"w": jnp.ones(2), "unit": "m"})
        >>> flat
        Array([1., 1.], dtype=float32)
        >>> structure.unravel([2, 3])
        {'w': Array([2., 3.], dtype=float32), 'unit': 'm'}
    """
    flat = flatten_in_order(tree)
    found, choices = _parts_and_choices(
        tree, flat, select, has_bounds=bounds is not None
    )
    is_chosen = [choice is not False for choice in choices]
    arrays, static = partition_flat(tree, flat, is_chosen or None)
    roles = static.skeleton.roles
    if roles.has_numpy:
        _refuse_masked_leaves(tree, flat)
    dtypes = () if choices else tuple(attribute_of_each("dtype", arrays))
    flags = compress(is_chosen, roles.is_array) if choices else map(is_numeric, dtypes)
    selected = tuple(flags)

    def path_of(index: int) -> str:  # there is no layout to ask yet
        paths = compress(leaf_paths(tree), roles.is_array)
        return shown(list(compress(paths, selected))[index])

    leaves, left_out, entries = arrays, [], {}
    is_ready = dtypes and all(selected) and WIDE_DTYPES.isdisjoint(dtypes)
    if not (is_ready and is_on_device(arrays)):
        leaves = from_host(list(compress(arrays, selected)), path_of)
        left_out = list(compress(arrays, map(operator.not_, selected)))
        dtypes = tuple(attribute_of_each("dtype", leaves))
    for index, choice in enumerate(compress(choices, is_chosen)):
        if isinstance(choice, np.ndarray):
            left_out.append(leaves[index])
            entries[index] = EntryMask(choice)
            leaves[index] = entries[index].take(leaves[index])
    plan = plan_for(attribute_of_each("shape", leaves), dtypes, bool(split_complex))
    if not plan.size and any(isinstance(x, float) for x in static.skeleton.metadata):
        warnings.warn(
            "The vector is empty, since Python floats are metadata. To take them in, "
            "pass select=eqx.is_inexact_array_like, or make them arrays.",
            stacklevel=2,
        )
    chosen = list(compress(leaf_parts(found), is_chosen))
    limits = vector_bounds(
        found, chosen, plan, entries, {} if bounds is None else bounds
    )
    shapes = tuple(getattr(x, "shape", ()) for x in arrays) if left_out else plan.shapes
    layout = Layout(static, shapes, selected, plan, entries, limits)
    return join_leaves(leaves, plan, (), layout.path_of), assemble(
        layout, map(private_copy, left_out)
    )


def _parts_and_choices(
    tree: PyTree, flat: Flat, select: PyTree, has_bounds: bool
) -> tuple[list[Part], list[Choice]]:
    """The tree's parts, and a choice for each leaf; each empty if it is not needed.

    Finding the paths takes longer than all the rest of `ravel`.
    """
    is_marked = has_bounds or any(map(fixes_or_bounds, flat.node_types))
    if is_marked or not is_predicate(select, tree):
        found = parts(tree)
        return found, select_leaves(found, select)
    if select is eqx.is_array:
        return [], []
    return [], [accepts(select, leaf) for leaf in flat.leaves]


def _refuse_masked_leaves(tree: PyTree, flat: Flat) -> None:
    for index, leaf in enumerate(flat.leaves):
        if isinstance(leaf, np.ma.MaskedArray):
            refuse_masked(leaf, shown(leaf_paths(tree)[index]))
