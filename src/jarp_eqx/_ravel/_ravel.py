"""`ravel`, and the choice of leaves that go into the vector."""

import operator
import warnings
from itertools import compress
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jarp_eqx._ravel._join import from_host, join
from jarp_eqx._ravel._kept import keep
from jarp_eqx._ravel._layout import Layout
from jarp_eqx._ravel._plan import plan_for
from jarp_eqx._ravel._prefix import no_prefix, spread
from jarp_eqx._ravel._structure import Structure, assemble
from jarp_eqx._text import short
from jarp_eqx.tree._data import NUMBERS, flatten, is_numeric
from jarp_eqx.tree._partition import partition_with
from jarp_eqx.tree._walk import leaf_paths, shown

_dtype_of = operator.attrgetter("dtype")
_shape_of = operator.attrgetter("shape")


def _is_bool_scalar(value: Any) -> bool:
    return eqx.is_array(value) and value.shape == () and value.dtype == np.bool_


def _chosen(tree: Any, select: Any) -> list[bool]:
    """For each leaf, whether `select` asks for it and it is a number or an array."""
    leaves, treedef = flatten(tree)
    # A module of bools may be callable too, but it has the type of the tree.
    if callable(select) and type(select) is not type(tree):
        rules = [(select, False)] * len(leaves)
    elif (found := spread(select, treedef)) is None:
        raise no_prefix("`select`", select, tree)
    else:
        depths = (len(keys) for keys, _ in jax.tree.leaves_with_path(tree))
        rules = [(v, d == depth) for (v, d), depth in zip(found, depths, strict=True)]
    chosen = []
    for index, (leaf, (rule, is_exact)) in enumerate(zip(leaves, rules, strict=True)):
        is_array = eqx.is_array(leaf)
        if not is_array and not isinstance(leaf, NUMBERS):
            chosen.append(False)
        elif isinstance(rule, bool) or _is_bool_scalar(rule):
            is_named_float = is_exact and isinstance(leaf, float | complex)
            chosen.append(bool(rule) and (is_array or is_named_float))
        elif callable(rule):
            chosen.append(bool(rule(leaf)))
        else:
            raise TypeError(
                "`select` must be a predicate or a tree of bools, but has "
                f"{short(rule)} for {shown(leaf_paths(tree)[index])}."
            )
    return chosen


def ravel(
    tree: Any, /, *, select: Any = eqx.is_array, split_complex: bool = False
) -> tuple[jax.Array, Structure]:
    """Put the arrays of a mixed tree into one flat vector.

    Args:
        tree: Any PyTree.
        select: Which leaves go in: a predicate on leaves, or a prefix tree of bools.
            By default it is every numeric or bool array. The arrays left out, and
            typed PRNG keys always, stay in the structure.
        split_complex: Whether to write each complex entry as its real part followed
            by its imaginary part, for solvers that take only real vectors.

    Returns:
        The leaves in JAX's order, at their promoted dtype; and the
            [`Structure`][jarp_eqx.Structure] that maps between vectors and trees.

    Raises:
        ValueError: If the vector's dtype cannot hold an integer exactly.

    Examples:
        >>> flat, structure = jarp.ravel({"w": jnp.ones(2), "unit": "m"})
        >>> flat
        Array([1., 1.], dtype=float32)
        >>> structure.unravel([2, 3])
        {'w': Array([2., 3.], dtype=float32), 'unit': 'm'}
    """
    chosen = None if select is eqx.is_array else _chosen(tree, select)
    arrays, static = partition_with(tree, (lambda _: chosen) if chosen else None)
    if chosen is None:
        selected = tuple(map(is_numeric, map(_dtype_of, arrays)))
    else:
        asked = compress(chosen, static.skeleton.roles.is_array)
        selected = tuple(
            flag and (not eqx.is_array(array) or is_numeric(array.dtype))
            for flag, array in zip(asked, arrays, strict=True)
        )
    kept = ()
    if not all(selected):
        kept = tuple(map(keep, compress(arrays, map(operator.not_, selected))))

    def path_of(index: int) -> str:  # there is no layout to ask yet
        paths = compress(leaf_paths(tree), static.skeleton.roles.is_array)
        return shown(list(compress(paths, selected))[index])

    leaves = from_host(list(compress(arrays, selected)), path_of)
    plan = plan_for(map(_shape_of, leaves), map(_dtype_of, leaves), bool(split_complex))
    if plan.size == 0 and any(isinstance(x, float) for x in static.skeleton.metadata):
        warnings.warn(
            "The vector is empty, since Python floats are metadata. To take them in, "
            "pass select=eqx.is_inexact_array_like, or make them arrays.",
            stacklevel=2,
        )
    shapes = plan.shapes if not kept else tuple(map(np.shape, arrays))
    layout = Layout(static, shapes, selected, plan)
    return join(leaves, plan, (), layout.path_of), assemble(layout, kept)
