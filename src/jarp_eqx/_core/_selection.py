"""Which leaves, and which of their entries, a choice such as `select=` covers."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Literal, TypeAlias, TypeGuard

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
    is_shaped,
    kind_rank,
    on_device,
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
from jarp_eqx._text import described, entry_name, short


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
# Patterns, a dict by pattern, a predicate, or a prefix tree.
Selection: TypeAlias = str | Iterable[str] | Callable[[PyTree], object] | PyTree

_ENTRY_NAME = re.compile(r"(.*)\[(-?\d+(?:, ?-?\d+)*)\]")


def is_predicate(select: object, tree: PyTree) -> bool:
    # A module of bools may be callable too, but it has the type of the tree.
    return callable(select) and type(select) is not type(tree)


def is_numeric_leaf(leaf: PyTree) -> bool:
    return is_numeric(leaf.dtype) if eqx.is_array(leaf) else isinstance(leaf, NUMBERS)


def is_inexact_leaf(leaf: PyTree) -> bool:
    if is_shaped(leaf):
        return kind_rank(leaf.dtype) in (2, 3)
    return isinstance(leaf, float | complex)


def is_nothing(exclude: object) -> bool:
    return exclude is None or (isinstance(exclude, tuple | list) and not exclude)


def select_leaves(
    found: Sequence[Part],
    select: Selection,
    exclude: Selection,
    caller: str,
    can_take: Callable[[PyTree], bool],
) -> list[Choice]:
    """Decide for each leaf of the tree whose parts were `found`."""
    chosen = _Reader(found, caller, "select", can_take).choices(select)
    if is_nothing(exclude):
        return chosen
    excluded = _Reader(found, caller, "exclude", can_take).choices(exclude)
    return [
        wanted if unwanted is False else _simplified(wanted & ~np.asarray(unwanted))
        for wanted, unwanted in zip(chosen, excluded, strict=True)
    ]


def _simplified(mask: Any) -> Choice:
    return mask if mask.ndim and mask.any() and not mask.all() else bool(mask.all())


class _Reader:
    """Reads one `select` or `exclude` against a tree.

    They differ in that `select` spares fixed fields and Python floats, unless it names
    them.
    """

    def __init__(
        self,
        found: Sequence[Part],
        caller: str,
        option: Literal["select", "exclude"],
        can_take: Callable[[PyTree], bool],
    ) -> None:
        self.found, self.leaves, self.can_take = found, leaf_parts(found), can_take
        self.subject, self.option = f"{caller}({option}=)", f"`{option}`"
        self.selects = option == "select"

    def choices(self, given: Any) -> list[Choice]:
        tree = self.found[0].value
        if isinstance(given, str | Set | Iterator):
            given = [given] if isinstance(given, str) else list(given)
        if isinstance(given, list | tuple) and {*map(type, given)} <= {str}:
            return self._by_pattern(list(given), [True] * len(given))
        if is_predicate(given, tree):
            values = [(given, 0)] * len(self.leaves)
        elif (values := spread(given, jax.tree.structure(tree))) is None:
            if is_by_pattern(given):
                return self._by_pattern(list(given), list(given.values()))
            raise no_prefix(self.option, given, tree)

        def choice(leaf: Part, value: object, depth: int) -> Choice:
            # Only a `True` of its own reaches a fixed field.
            if any(callable(value) or depth < f.depth for f in self._fixed(leaf)):
                return False
            return self._choice(leaf, value, is_named=depth == leaf.depth)

        return [choice(x, *pair) for x, pair in zip(self.leaves, values, strict=True)]

    def _fixed(self, leaf: Part) -> list[Part]:
        return fixed_fields(self.found, leaf) if self.selects else []

    def _by_pattern(self, texts: list[str], values: list[object]) -> list[Choice]:
        entries = self._split_entry_names(texts)
        patterns = Patterns(texts, self.subject, values)
        patterns.check(self.found)
        if self.selects:
            self._refuse_metadata_floats(patterns)
        choices, used = [], set()
        for leaf in self.leaves:
            reaching = patterns.reaching(leaf.path, self._fixed(leaf))
            whole = max((i for i in reaching if i not in entries), default=-1)
            choice: Choice = False
            if whole >= 0:
                is_named = isinstance(leaf.value, NUMBERS) and patterns.spells_out(
                    whole, [leaf.path]
                )
                choice = self._choice(leaf, values[whole], is_named)
            for index in reaching:
                if index > whole and index in patterns.naming(leaf.path):
                    choice = self._with_entry(
                        leaf, choice, entries[index], values[index]
                    )
            choices.append(choice)
            if choice is not False or (
                is_shaped(leaf.value) and self.can_take(leaf.value)
            ):
                used.update(reaching)
        # If nothing at all is chosen, the caller says why.
        if self.selects and any(choice is not False for choice in choices):
            patterns.warn_of_idle(used, "array that can be chosen")
        return choices

    def _split_entry_names(self, texts: list[str]) -> dict[int, tuple[int, ...]]:
        """Cut the index off each name like `"k[1]"`, unless a dict has such a key."""
        entries = {}
        for position, text in enumerate(texts):
            if name := _ENTRY_NAME.fullmatch(text):
                both = Patterns([text, name[1]], self.subject)
                naming = {i for leaf in self.leaves for i in both.naming(leaf.path)}
                if naming == {1} and not any(
                    0 in both.naming(p.path) for p in self.found
                ):
                    texts[position] = name[1]
                    entries[position] = tuple(map(int, name[2].split(",")))
        return entries

    def _with_entry(
        self, leaf: Part, choice: Choice, index: tuple[int, ...], wanted: object
    ) -> Choice:
        if not self.can_take(leaf.value):
            return False
        mask = np.array(np.broadcast_to(choice, np.shape(leaf.value)))
        if len(index) > mask.ndim or any(
            not -size <= i < size for i, size in zip(index, mask.shape, strict=False)
        ):
            raise ValueError(
                f"{self.option} names {entry_name(leaf.path, index)}, but the shape of "
                f"{shown(leaf.path)} is {mask.shape}. Entries count from 0."
            )
        mask[index] = self._as_mask(wanted, np.shape(mask[index]), leaf.path)
        return _simplified(mask)

    def _refuse_metadata_floats(self, patterns: Patterns) -> None:
        for part in self.found:
            if part.in_metadata and isinstance(part.value, float):
                for index in patterns.naming(part.path):
                    is_named = patterns.spells_out(index, [part.path])
                    if is_named and not is_false(patterns.values[index]):
                        raise ValueError(
                            f"`select` names {part.path}, but a static() or auto() "
                            "field holds that number as metadata. Make it an array."
                        )

    def _choice(self, leaf: Part, wanted: object, is_named: bool) -> Choice:
        value = leaf.value
        if wanted is False or not self.can_take(value):
            return False
        if callable(wanted):
            return ask_predicate(wanted, value)
        if wanted is not True:
            mask = _simplified(self._as_mask(wanted, np.shape(value), leaf.path))
            if mask is not True:
                return mask is not False and np.broadcast_to(mask, value.shape)
        is_named_float = is_named and isinstance(value, float | complex)
        return is_shaped(value) or is_named_float or not self.selects

    def _as_mask(self, wanted: object, shape: tuple[int, ...], path: str) -> np.ndarray:
        if isinstance(wanted, jax.core.Tracer):
            raise TypeError(
                f"{self.option} has a traced mask for {shown(path)}, but the number of "
                "entries depends on it. Use a NumPy array, or choose outside jit."
            )
        mask = np.asarray(wanted)
        if mask.dtype != np.bool_:
            raise TypeError(
                f"{self.option} must be a predicate, patterns, or bool arrays or a "
                f"tree of bools, but has {short(wanted)} for {shown(path)}."
            )
        try:
            np.broadcast_to(mask, shape)
        except ValueError:
            raise ValueError(
                f"{self.option} has the mask {described(mask)} for {shown(path)}, "
                f"which does not broadcast to its shape {shape}."
            ) from None
        return mask


def bounds_at(
    found: Sequence[Part],
    leaf: Part,
    dtype: np.dtype,
    given: Patterns,
    may_trace: bool = False,
) -> Bounds | None:
    """The fitted bounds of a leaf: the `given` ones, or else those declared."""
    subject, shape = shown(leaf.path), np.shape(leaf.value)
    if (index := given.winner(leaf.path)) is None:
        own = [declared.bounds for _, declared in marked_fields(found, leaf)]
    else:
        pair = given.values[index]
        if pair is not None and not isinstance(pair, Bounds):  # once for all its leaves
            pair = given.values[index] = Bounds.parse(pair, subject, may_trace)
        own = [pair]
    result = None
    for bounds in own:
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

    @functools.cached_property
    def _on_device(self) -> Any:
        return on_device(self.indices)

    def mask(self) -> np.ndarray:
        bits = np.unpackbits(np.frombuffer(self._key[1], np.uint8))
        return bits[: np.prod(self.shape)].astype(bool).reshape(self.shape)

    def take(self, array: Array | np.ndarray) -> Array | np.ndarray:
        """The chosen entries along a last axis, behind any batch axes."""
        if isinstance(array, np.ndarray):
            return _flat(array, len(self.shape))[..., self.indices]
        return _take(array, self._on_device, len(self.shape))

    def take_compact(self, array: AnyArray) -> Any:
        """`take` for an array that only broadcasts to the shape, as a bound does."""
        if array.size == 1:
            return array.reshape(1)
        xp: Any = np if isinstance(array, np.ndarray) else jnp
        return self.take(xp.broadcast_to(array, self.shape))

    def put(self, entries: Array, whole: Array | np.ndarray) -> Array:
        """A copy of `whole` with these entries, and with their batch axes."""
        return _put(entries, self._on_device, whole)

    def put_sharded(self, entries: Array, whole: Array) -> Array:
        """`put` without batch axes, for a result that is sharded as `whole` is."""
        return _put_sharded(entries, self._on_device, whole)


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


@jax.jit
def _put_sharded(entries: Array, indices: Array, whole: Array) -> Array:
    sharding = jax.typeof(whole).sharding
    return (
        whole.astype(entries.dtype)
        .at[jnp.unravel_index(indices, whole.shape)]
        .set(
            replicated(entries),
            indices_are_sorted=True,
            unique_indices=True,
            out_sharding=sharding if any(sharding.spec) else None,
        )
    )
