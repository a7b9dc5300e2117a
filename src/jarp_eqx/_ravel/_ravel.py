"""`ravel`: from a tree to its vector and its `Structure`."""

import operator
from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import equinox as eqx
import jax
import numpy as np

from jarp_eqx._constraints._bounds import Bounds
from jarp_eqx._partition._arrays import (
    WIDE_DTYPES,
    as_plain_numpy,
    is_numeric,
)
from jarp_eqx._partition._skeleton import partition
from jarp_eqx._paths._entries import EntryMask
from jarp_eqx._paths._leaf_options import Option
from jarp_eqx._paths._parts import Part, constrains_a_field, leaf_paths, parts, shown
from jarp_eqx._paths._passed_over import refuse_lookalikes, reusable
from jarp_eqx._paths._rules import ByRule
from jarp_eqx._paths._selection import (
    Choice,
    Selection,
    is_numeric_leaf,
    select_leaves,
)
from jarp_eqx._ravel._bounds import VectorBounds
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
    bounds: ByRule | None = None,
    split_complex: bool = False,
) -> tuple[jax.Array, Structure[_T]]:
    """Put the arrays of a mixed tree into one flat vector.

    Args:
        tree: Any PyTree.
        select: The [rules](choosing.md) for what goes in. By default it is every
            numeric or bool array that is not `trainable=False`. What is left out stays
            in the structure, as typed PRNG keys always do.
        exclude: What to leave out nevertheless.
        bounds: `{rule: (lower, upper)}`, in place of what the fields declare.
        split_complex: Whether to write each complex entry as its real part followed
            by its imaginary part, for solvers that take only real vectors.

    Returns:
        The leaves in JAX's order, at their promoted dtype; and the
            [`Structure`][jarp_eqx.Structure] that maps between vectors and trees.

    Raises:
        ValueError: If the vector's dtype cannot hold an integer exactly, or a
            rule matches nothing.

    Examples:
        >>> flat, structure = jarp.ravel({"w": jnp.ones(2), "unit": "m"})
        >>> flat
        Array([1., 1.], dtype=float32)
        >>> structure.unravel([2, 3])
        {'w': Array([2., 3.], dtype=float32), 'unit': 'm'}
    """
    arrays, skeleton = partition(tree)
    every_leaf = skeleton.leaves(arrays)
    rules = "**" if select is eqx.is_array else select
    if skeleton.roles.has_lookalikes:
        rules, exclude = reusable(rules), reusable(exclude)
        refuse_lookalikes(parts(tree), rules, exclude, "ravel", is_numeric_leaf)
    is_default = select is eqx.is_array and isinstance(exclude, tuple) and not exclude
    is_marked = any(map(constrains_a_field, skeleton.node_types))

    # Walking the tree takes longer than all the rest, so it is done only if need be.
    all_parts, chosen, excluded, dtypes = [], {}, {}, ()
    if is_default and not is_marked and bounds is None:
        dtypes = tuple(attribute_of_each("dtype", arrays))
        selected = tuple(map(is_numeric, dtypes))
    else:
        all_parts = parts(tree)
        chosen, excluded = select_leaves(
            all_parts, rules, exclude, "ravel", is_numeric_leaf
        )
        is_chosen = [i in chosen for i, part in enumerate(all_parts) if part.is_leaf]
        arrays, skeleton = partition(tree, also=is_chosen)
        selected = tuple(compress(is_chosen, skeleton.roles.is_array))
    is_empty = not any(selected)
    if is_empty or (
        is_default and jax.ShapeDtypeStruct in map(type, skeleton.metadata)
    ):
        _refuse_missing_leaves(every_leaf, select)

    def path_of(index: int) -> str:  # there is no layout to ask yet
        paths = compress(leaf_paths(tree), skeleton.roles.is_array)
        return shown(list(compress(paths, selected))[index])

    leaves, left_out, masks = arrays, [], {}
    is_ready = dtypes and all(selected) and WIDE_DTYPES.isdisjoint(dtypes)
    if not (is_ready and is_on_device(arrays)):
        leaves = from_host(list(compress(arrays, selected)), path_of)
        others = compress(arrays, map(operator.not_, selected))
        left_out = list(map(as_plain_numpy, others))
        dtypes = tuple(attribute_of_each("dtype", leaves))
    for index, choice in enumerate(chosen.values()):
        if isinstance(choice, np.ndarray):
            left_out.append(leaves[index])
            masks[index] = EntryMask(choice)
            leaves[index] = masks[index].take(leaves[index])

    plan = plan_for(attribute_of_each("shape", leaves), dtypes, bool(split_complex))
    by_leaf = _bounds_by_leaf(all_parts, chosen, excluded, plan, masks, bounds)
    shapes = tuple(getattr(x, "shape", ()) for x in arrays) if left_out else plan.shapes
    layout = Layout(
        skeleton, shapes, selected, plan, masks, VectorBounds(by_leaf, plan)
    )
    layout.marked = Marked.among(all_parts, [all_parts[index] for index in chosen])
    vector = join_leaves(leaves, plan, (), layout.path_of)
    return vector, assemble(layout, map(private_copy, left_out))


def _bounds_by_leaf(
    all_parts: Sequence[Part],
    chosen: Mapping[int, Choice],
    excluded: Collection[int],
    plan: Plan,
    masks: Mapping[int, EntryMask],
    given: ByRule | None,
) -> dict[int, Bounds]:
    """The bounds of each leaf in the vector, by its position among those leaves."""
    if given is None and not any(x.declared and x.declared.bounds for x in all_parts):
        return {}
    option = Option(all_parts, given, "ravel", "bounds", {*chosen, *excluded})
    by_leaf = {}
    for leaf, index in enumerate(chosen):
        if bounds := option.bounds_at(index, plan.dtypes[leaf]):
            if leaf in masks:
                bounds = Bounds(*map(masks[leaf].take_compact, bounds.sides))
            by_leaf[leaf] = bounds
    return by_leaf


def _refuse_missing_leaves(leaves: Sequence[object], select: Selection) -> None:
    """Refuse a vector that lacks what the user will take to be in it."""
    if select is False or (isinstance(select, list | tuple) and not select):
        return
    if jax.ShapeDtypeStruct in map(type, leaves):
        raise ValueError(
            "ravel leaves out each jax.ShapeDtypeStruct, since it has no values. For "
            "the size of the vector, use filter_eval_shape(jarp.ravel, tree). If this "
            "is meant, name the rest in select=."
        )
    if any(eqx.is_array(x) and is_numeric_leaf(x) for x in leaves):
        raise ValueError(
            "The vector is empty, since every array is fixed or is not selected. What "
            "select= does not cover stays out, so for all but some arrays use "
            "exclude=. If this is meant, pass select=False."
        )
    if any(isinstance(x, float) for x in leaves):
        raise ValueError(
            "The vector is empty, since Python floats are metadata. To take them in, "
            "pass select=eqx.is_inexact_array_like, or make them arrays."
        )
