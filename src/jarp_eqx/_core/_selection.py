"""Which leaves, and which of their entries, a choice such as `select=` covers."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeGuard

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import (
    NUMBERS,
    AnyArray,
    PyTreeDef,
    flatten,
    is_numeric,
    replicated,
)
from jarp_eqx._core._bounds import Bounds
from jarp_eqx._core._diff import Difference, first_difference
from jarp_eqx._core._paths import (
    Part,
    Patterns,
    children,
    fixed_fields,
    is_false,
    leaf_parts,
    marked_fields,
    shown,
)
from jarp_eqx._internals import ask_predicate
from jarp_eqx._text import described, short


def spread(prefix: PyTree, treedef: PyTreeDef) -> list[tuple[Any, int]] | None:
    """For each leaf, its value in `prefix` and that value's depth, or `None`."""
    flatten(prefix)  # refuses a cycle
    pairs, outer = jax.tree.flatten_with_path(prefix, lambda node: node is None)
    found, pending, values = [], [(outer, treedef)], iter(pairs)
    while pending:
        ours, theirs = pending.pop()
        if (node := ours.node_data()) is None:
            keys, value = next(values)
            found += [(value, len(keys))] * theirs.num_leaves
            continue
        inside = ours.children(), theirs.children()
        if node != theirs.node_data() or len(inside[0]) != len(inside[1]):
            return None
        pending += reversed([*zip(*inside, strict=True)])
    return found


def is_by_pattern(given: object) -> TypeGuard[Mapping[str, Any]]:
    """Whether a value that is no prefix tree can be read as `{pattern: value}`."""
    return isinstance(given, Mapping) and all(
        isinstance(key, str) and not isinstance(value, Mapping)
        for key, value in given.items()
    )


def no_prefix(subject: str, prefix: PyTree, tree: PyTree) -> ValueError:
    def counts(difference: Difference) -> bool:
        is_node = difference.left is not None and children(difference.left) is not None
        return difference.kind == "structure" and is_node

    detail = first_difference(prefix, tree, counts)
    return ValueError(f"{subject} is not a prefix of the tree: {detail}.")


# All of a leaf, none of it, or the entries under a mask of its shape.
Choice = bool | np.ndarray
# What `select` says about one leaf, and whether it says so of that leaf alone.
_Rule = tuple[Any, bool]


def is_predicate(select: object, tree: PyTree) -> bool:
    # A module of bools may be callable too, but it has the type of the tree.
    return callable(select) and type(select) is not type(tree)


def accepts(predicate: Callable[[Any], object], leaf: PyTree) -> bool:
    return _is_numeric(leaf) and ask_predicate(predicate, leaf)


def _is_numeric(leaf: PyTree) -> bool:
    return is_numeric(leaf.dtype) if eqx.is_array(leaf) else isinstance(leaf, NUMBERS)


def select_leaves(found: Sequence[Part], select: object) -> list[Choice]:
    """Decide for each leaf of the tree whose parts were `found`."""
    leaves = leaf_parts(found)
    return list(map(_choice, leaves, _rules(found, leaves, select)))


def _rules(
    found: Sequence[Part], leaves: Sequence[Part], select: Any
) -> Iterator[_Rule]:
    tree = found[0].value
    if isinstance(select, str):
        select = [select]
    if isinstance(select, list | tuple) and {*map(type, select)} == {str}:
        return _by_pattern(found, leaves, select, [True] * len(select))
    if is_predicate(select, tree):
        values = [(select, 0)] * len(leaves)
    elif (values := spread(select, jax.tree.structure(tree))) is None:
        if is_by_pattern(select):
            return _by_pattern(found, leaves, list(select), list(select.values()))
        raise no_prefix("`select`", select, tree)

    def rule(leaf: Part, value: object, depth: int) -> _Rule:
        fixed = fixed_fields(found, leaf)  # only a `True` of its own reaches one
        is_skipped = any(callable(value) or depth < field.depth for field in fixed)
        return False if is_skipped else value, depth == leaf.depth

    return (rule(leaf, *pair) for leaf, pair in zip(leaves, values, strict=True))


def _by_pattern(
    found: Sequence[Part],
    leaves: Sequence[Part],
    texts: Sequence[str],
    values: Sequence[object],
) -> Iterator[_Rule]:
    patterns = Patterns(texts, "ravel(select=)", values)
    patterns.check([part.path for part in found])
    for part in found:
        if part.in_metadata and isinstance(part.value, float):
            for index in patterns.naming(part.path):
                is_named = patterns.spells_out(index, [part.path])
                if is_named and not is_false(values[index]):
                    raise ValueError(
                        f"`select` names {part.path}, but a static() or auto() field "
                        "holds that number as metadata. Make it an array."
                    )
    for leaf in leaves:
        index = patterns.winner(leaf.path, fixed_fields(found, leaf))
        if index is None:
            yield False, False
        else:
            yield values[index], patterns.spells_out(index, [leaf.path])


def _choice(leaf: Part, rule: _Rule) -> Choice:
    (wanted, is_own), value = rule, leaf.value
    if callable(wanted):
        return accepts(wanted, value)
    if wanted is False or not _is_numeric(value):
        return False
    mask = _as_mask(wanted, np.shape(value), leaf.path)
    if mask.ndim and mask.any() and not mask.all():
        return np.broadcast_to(mask, value.shape)
    is_named_float = is_own and isinstance(value, float | complex)
    return bool(mask.all()) and (eqx.is_array(value) or is_named_float)


def _as_mask(wanted: object, shape: tuple[int, ...], path: str) -> np.ndarray:
    if isinstance(wanted, jax.core.Tracer):
        raise TypeError(
            f"`select` has a traced mask for {shown(path)}, but the length of the "
            "vector depends on it. Use a NumPy array, or call ravel outside jit."
        )
    mask = np.asarray(wanted)
    if mask.dtype != np.bool_:
        raise TypeError(
            "`select` must be a predicate, patterns, or bool arrays or a tree of "
            f"bools, but has {short(wanted)} for {shown(path)}."
        )
    try:
        np.broadcast_to(mask, shape)
    except ValueError:
        raise ValueError(
            f"`select` has the mask {described(mask)} for {shown(path)}, which does "
            f"not broadcast to its shape {shape}."
        ) from None
    return mask


def bounds_at(
    found: Sequence[Part],
    leaves: Sequence[Part],
    dtype: np.dtype,
    given: Patterns,
    may_trace: bool = False,
) -> Bounds | None:
    """The fitted bounds of `leaves[0]`: the `given` ones, or else those declared.

    The other `leaves` are tied to it, so what their fields declare must hold too.
    """
    subject, shape = shown(leaves[0].path), np.shape(leaves[0].value)
    if (index := given.winner(leaves[0].path)) is None:
        own = [d.bounds for leaf in leaves for _, d in marked_fields(found, leaf)]
    else:
        pair = given.values[index]
        if pair is not None and not isinstance(pair, Bounds):  # once for all its leaves
            pair = given.values[index] = Bounds.parse(pair, subject, may_trace)
        own = [pair]
    result = None
    for bounds in dict.fromkeys(own):
        if bounds is not None and not bounds.is_open:
            fitted = bounds.fitted(shape, dtype, subject)
            result = fitted if result is None else result.intersection(fitted, subject)
    return None if result is None or result.is_open else result


class EntryMask:
    """A concrete entry mask, in a form that can be hashed and used to index."""

    def __init__(self, mask: np.ndarray) -> None:
        self.shape = mask.shape
        self.indices = np.flatnonzero(mask).astype(
            np.int32 if mask.size < 2**31 else int
        )
        self._key = self.shape, np.packbits(mask).tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EntryMask) and self._key == other._key

    def mask(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self._key[1], np.uint8))
        return bits[: np.prod(self.shape)].astype(bool).reshape(self.shape)

    def take(self, array: Array | np.ndarray) -> Array | np.ndarray:
        """The chosen entries along a last axis, behind any batch axes."""
        if isinstance(array, np.ndarray):
            return _flat(array, len(self.shape))[..., self.indices]
        return _take(array, self.indices, len(self.shape))

    def take_compact(self, array: AnyArray) -> Any:
        """`take` for an array that only broadcasts to the shape, as a bound does."""
        if array.size == 1:
            return array.reshape(1)
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        return self.take(xp.broadcast_to(array, self.shape))

    def put(self, entries: Array, whole: Array | np.ndarray) -> Array:
        """A copy of `whole` with these entries, and with their batch axes."""
        return _put(entries, self.indices, whole)


def _flat(array: Array | np.ndarray, ndim: int) -> Array | np.ndarray:
    batch = array.shape[: array.ndim - ndim]
    return array.reshape(*batch, math.prod(array.shape[len(batch) :]))


@functools.partial(jax.jit, static_argnums=2)
def _take(array: Array, indices: Array, ndim: int) -> Array:
    return jnp.take(_flat(replicated(array), ndim), indices, axis=-1, mode="clip")


@jax.jit
def _put(entries: Array, indices: Array, whole: Array) -> Array:
    batch = entries.shape[:-1]
    flat = replicated(whole).astype(entries.dtype).reshape(-1)
    places = jnp.broadcast_to(flat, (*batch, flat.size)).at[..., indices]
    filled = places.set(entries, indices_are_sorted=True, unique_indices=True)
    return filled.reshape(*batch, *whole.shape)
