"""`ravel`: from a tree to its vector and its `Structure`."""

import operator
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import TypeVar

import equinox as eqx
import jax
import jax.core
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._core._arrays import (
    WIDE_DTYPES,
    is_numeric,
    refuse_masked,
)
from jarp_eqx._core._bounds import Bounds, BoundsLike
from jarp_eqx._core._entries import EntryMask
from jarp_eqx._core._paths import (
    Part,
    Patterns,
    constrains_a_field,
    leaf_parts,
    leaf_paths,
    parts,
    shown,
)
from jarp_eqx._core._selection import (
    Choice,
    Selection,
    is_numeric_leaf,
    select_leaves,
)
from jarp_eqx._core._skeleton import Skeleton, partition
from jarp_eqx._ravel._bounds import (
    VectorBounds,
    bounds_at,
)
from jarp_eqx._ravel._kernels import (
    Plan,
    attribute_of_each,
    from_host,
    is_on_device,
    join_leaves,
    plan_for,
)
from jarp_eqx._ravel._layout import (
    Layout,
    Marked,
)
from jarp_eqx._ravel._stored import (
    private_copy,
)
from jarp_eqx._ravel._structure import Structure, assemble

_T = TypeVar("_T")


def ravel(
    tree: _T,
    /,
    *,
    select: Selection = eqx.is_array,
    exclude: Selection = (),
    bounds: Mapping[str, BoundsLike | None] | None = None,
    split_complex: bool = False,
) -> tuple[jax.Array, Structure[_T]]:
    """Put the arrays of a mixed tree into one flat vector.

    Args:
        tree: Any PyTree.
        select: What goes in. It is a pattern or a list of them, as in
            [`find`][jarp_eqx.tree.find], which may name an entry, as in `"k[1]"`; a
            dict from those to bools, or to concrete bool arrays that choose entries; a
            prefix tree of such values; or a predicate on leaves. By default it is
            every numeric or bool array that is not `trainable=False`. What is left
            out, and typed PRNG keys always, stays in the structure.
        exclude: What to leave out nevertheless, in any of those forms.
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
    arrays, static = partition(tree)
    every_leaf = static.leaves(arrays)
    found, choices = _parts_and_choices(
        tree, static, every_leaf, select, exclude, has_bounds=bounds is not None
    )
    is_chosen = [choice is not False for choice in choices]
    if is_chosen:
        arrays, static = partition(tree, is_chosen)
    roles = static.roles
    if roles.has_numpy:
        _refuse_masked_leaves(tree, every_leaf)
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
    if not leaves or jax.ShapeDtypeStruct in map(type, static.metadata):
        _warn_of_missing_leaves(every_leaf, select, exclude, is_empty=not leaves)
    chosen = list(compress(leaf_parts(found), is_chosen))
    by_leaf = _bounds_by_leaf(found, chosen, plan, entries, bounds)
    shapes = tuple(getattr(x, "shape", ()) for x in arrays) if left_out else plan.shapes
    layout = Layout(
        static, shapes, selected, plan, entries, VectorBounds(by_leaf, plan)
    )
    layout.marked = Marked.among(found, chosen)
    vector = join_leaves(leaves, plan, (), layout.path_of)
    return vector, assemble(layout, map(private_copy, left_out))


def _parts_and_choices(
    tree: PyTree,
    static: Skeleton,
    every_leaf: Sequence[object],
    select: PyTree,
    exclude: Selection,
    has_bounds: bool,
) -> tuple[list[Part], list[Choice]]:
    """The tree's parts, and a choice for each leaf; each empty if it is not needed.

    Finding the paths takes longer than all the rest of `ravel`.
    """
    is_marked = has_bounds or any(map(constrains_a_field, static.node_types))
    if not is_marked and select is eqx.is_array and exclude == ():
        return [], []
    found, select = parts(tree), "**" if select is eqx.is_array else select
    chosen = select_leaves(found, select, exclude, "ravel", is_numeric_leaf)
    return found, [chosen.get(i, False) for i, x in enumerate(found) if x.is_leaf]


def _bounds_by_leaf(
    found: Sequence[Part],
    chosen: Sequence[Part],
    plan: Plan,
    entries: Mapping[int, EntryMask],
    given: Mapping[str, BoundsLike | None] | None,
) -> dict[int, Bounds]:
    if given is None and not any(p.declared and p.declared.bounds for p in found):
        return {}
    patterns = Patterns.of(given, "ravel(bounds=)", '{"**.rate": (0, None)}')
    patterns.check(found)
    by_leaf = {}
    for index, leaf in enumerate(chosen):
        if bounds := bounds_at(found, leaf, plan.dtypes[index], patterns):
            if index in entries:
                bounds = Bounds(*map(entries[index].take_compact, bounds.sides))
            by_leaf[index] = bounds
    return by_leaf


def _warn_of_missing_leaves(
    leaves: Sequence[object], select: Selection, exclude: Selection, is_empty: bool
) -> None:
    is_default = select is eqx.is_array and exclude == ()
    if select is False or (isinstance(select, list | tuple) and not select):
        return
    if jax.ShapeDtypeStruct in map(type, leaves) and (is_empty or is_default):
        raise ValueError(
            "ravel leaves out each jax.ShapeDtypeStruct, since it has no values. For "
            "the size of the vector, use filter_eval_shape(jarp.ravel, tree). If this "
            "is meant, name the rest in select=."
        )
    elif not is_empty:
        return
    elif any(eqx.is_array(x) and is_numeric_leaf(x) for x in leaves):
        raise ValueError(
            "The vector is empty, since every array is fixed or is not selected. What "
            "select= does not cover stays out, so for all but some arrays use "
            "exclude=. If this is meant, pass select=False."
        )
    elif any(isinstance(x, float) for x in leaves):
        raise ValueError(
            "The vector is empty, since Python floats are metadata. To take them in, "
            "pass select=eqx.is_inexact_array_like, or make them arrays."
        )


def _refuse_masked_leaves(tree: PyTree, every_leaf: Sequence[object]) -> None:
    for index, leaf in enumerate(every_leaf):
        if isinstance(leaf, np.ma.MaskedArray):
            refuse_masked(leaf, shown(leaf_paths(tree)[index]))
