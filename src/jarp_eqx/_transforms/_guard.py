"""Recognise a repeated call and pick out its arrays, without flattening it.

Flattening Equinox modules and comparing treedefs is most of a warm call's overhead.
A guard instead follows the paths of one known call. It can only confirm that another
call has the same metadata; on any doubt the caller flattens as usual.
"""

import dataclasses
import operator
import types
import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import Any

import equinox as eqx
from jax.tree_util import flatten_one_level, is_tree_node

from jarp_eqx.tree._metadata import Box, can_change, same
from jarp_eqx.tree._skeleton import ARRAY_TYPES, Roles, roles_of

_raw_attribute = object.__getattribute__
_NOT_KEPT = object()
_MAX_RECENT = 64


def _getter(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    """`itemgetter`, but giving a sequence for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return (lambda items, key=keys[0]: (items[key],)) if keys else lambda _: ()


def _children_and_data(node: Any) -> Sequence[Any]:
    children, data = flatten_one_level(node)
    return [*children, data]


def _keys(node: Any) -> tuple[list[str], int] | None:
    """The keys of a module or a plain dict, and how many come first as children."""
    if isinstance(node, eqx.Module):
        fields = dataclasses.fields(node)  # pyright: ignore[reportArgumentType]
        names = [f.name for f in fields if not f.metadata.get("static")]
        rest = _raw_attribute(node, "__dict__").keys() - {*names, "__annotations__"}
        return names + sorted(rest), len(names)
    if type(node) is dict and all(type(key) is str for key in node):
        return sorted(node), len(node)
    return None


def _can_change_or_die(value: Any) -> bool:
    content = value.value if isinstance(value, Box) else value
    return type(value) is types.MethodType or can_change(content)


class Guard:
    def __init__(self, call: Sequence[Any], anchor_ids: Collection[int]) -> None:
        items, arrays, metadata = list(call), [], []
        self._steps, all_keys = [], []
        pending = list(reversed(range(len(items))))
        while pending:  # depth first, which is JAX's order of leaves
            node = items[index := pending.pop()]
            cls, start = type(node), len(items)
            if isinstance(node, ARRAY_TYPES):
                arrays.append(index)
                continue
            if node is None or isinstance(node, Box) or not is_tree_node(cls):
                metadata.append(index)
                continue
            by_dict = isinstance(node, eqx.Module)
            inside = _raw_attribute(node, "__dict__") if by_dict else node
            if keys := _keys(node):
                get, length, num_children = _getter(keys[0]), len(inside), keys[1]
            elif cls in (tuple, list):
                get, length, num_children = tuple, len(node), len(node)
            else:
                get, length = _children_and_data, None
                num_children = len(get(node)) - 1
            items += get(inside)
            self._steps.append((index, cls, by_dict, length, get, len(items)))
            all_keys.append((index, cls, keys, len(items)))
            pending += reversed(range(start, start + num_children))
            metadata += range(start + num_children, len(items))
        self.form = all_keys, arrays  # guards of one form open a call in the same way
        self.arrays, self.metadata = _getter(arrays), _getter(metadata)
        values = self.metadata(items)
        # An id stays valid while its object lives, so each is kept or watched.
        self.ids = tuple(map(id, values))
        self._kept = [_NOT_KEPT if id(v) in anchor_ids else v for v in values]
        self.dead: list[Any] = []
        watched = (value for value in values if id(value) in anchor_ids)
        self._watchers = [weakref.ref(value, self.dead.append) for value in watched]
        self.is_sound = not any(map(_can_change_or_die, values))

    def open(self, items: list[Any]) -> bool:
        """Append to a call's items all that they hold, if they have the known form."""
        for index, cls, by_dict, length, get, end in self._steps:
            node = items[index]
            if type(node) is not cls:
                return False
            if by_dict:
                node = _raw_attribute(node, "__dict__")
            if length is not None and len(node) != length:
                return False
            try:
                items += get(node)
            except KeyError:
                return False
            if len(items) != end:
                return False
        return True

    def accepts(self, values: Sequence[Any], ids: Sequence[int]) -> bool:
        """Whether metadata that is not the very same objects is the same in value."""
        pairs = zip(self._kept, values, strict=True)
        others = compress(pairs, map(operator.ne, ids, self.ids))
        return all(same(old, new) for old, new in others)


def guard_for(
    call: Sequence[Any], arrays: Sequence[Any], anchor_ids: Collection[int]
) -> Guard | None:
    """Make a guard, if it finds in this call the very arrays that JAX found."""
    try:
        guard = Guard(call, anchor_ids)
    except KeyError:  # a module with a field that was never set
        return None
    items = list(call)
    found = guard.arrays(items) if guard.open(items) else ()
    agrees = list(map(id, found)) == list(map(id, arrays))
    return guard if guard.is_sound and agrees else None


def _nothing() -> Any:
    """Acts as a dead reference."""


class Recent:
    """The guarded programs of one function's recent calls, held weakly."""

    def __init__(self) -> None:
        self._last: Callable[[], Any] = _nothing
        self._by_ids: dict[tuple[int, ...], Callable[[], Any]] = {}

    def add(self, program: Any) -> None:
        if len(self._by_ids) >= _MAX_RECENT:
            self._by_ids.clear()
        if program.guard is not None:
            self._last = self._by_ids[program.guard.ids] = weakref.ref(program)

    def find(self, items: list[Any]) -> tuple[Any, Sequence[Any], Roles] | None:
        program = self._last()
        if program is None or not (guard := program.guard).open(items):
            return None
        values = guard.metadata(items)
        ids = tuple(map(id, values))
        if ids != guard.ids:
            other = self._by_ids.get(ids, _nothing)()
            if other is not None and other.guard.form == guard.form:
                program, guard = other, other.guard
            elif not guard.accepts(values, ids):
                return None
        arrays = guard.arrays(items)
        roles = roles_of(tuple(map(type, arrays)))
        if guard.dead or roles.has_metadata or program.body.has_fallback:
            return None
        return program, arrays, roles
