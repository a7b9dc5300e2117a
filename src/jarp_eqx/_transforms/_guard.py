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

from jarp_eqx.tree._metadata import Box, detach, same
from jarp_eqx.tree._skeleton import ARRAY_TYPES

_raw_attribute = object.__getattribute__
_NOT_KEPT = object()


def _getter(keys: Sequence[Any]) -> Callable[[Any], Sequence[Any]]:
    """`itemgetter`, but giving a sequence for any number of keys."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return (lambda items, key=keys[0]: (items[key],)) if keys else lambda _: ()


def _children_and_data(node: Any) -> Sequence[Any]:
    children, data = flatten_one_level(node)
    return [*children, data]


def _opening(node: Any) -> tuple[bool, int | None, Any, int]:
    """How to open a node: by its `__dict__`?, its length, a getter, its children."""
    if isinstance(node, eqx.Module):
        state = _raw_attribute(node, "__dict__")
        fields = dataclasses.fields(node)  # pyright: ignore[reportArgumentType]
        names = [f.name for f in fields if not f.metadata.get("static")]
        rest = [name for name in state if name not in (*names, "__annotations__")]
        return True, len(state), _getter(names + rest), len(names)
    if type(node) is dict and all(type(key) is str for key in node):
        return False, len(node), _getter(sorted(node)), len(node)
    if type(node) in (tuple, list):
        return False, len(node), tuple, len(node)
    return False, None, _children_and_data, len(_children_and_data(node)) - 1


class Guard:
    def __init__(self, call: Sequence[Any], anchor_ids: Collection[int]) -> None:
        items, arrays, metadata = list(call), [], []
        self._steps = []
        pending = list(reversed(range(len(items))))
        while pending:  # depth first, which is JAX's order of leaves
            index = pending.pop()
            node = items[index]
            if isinstance(node, ARRAY_TYPES):
                arrays.append(index)
            elif node is None or isinstance(node, Box) or not is_tree_node(type(node)):
                metadata.append(index)
            else:
                by_dict, length, get, num_children = _opening(node)
                start = len(items)
                items += get(_raw_attribute(node, "__dict__") if by_dict else node)
                self._steps.append(
                    (index, type(node), by_dict, length, get, len(items))
                )
                pending += reversed(range(start, start + num_children))
                metadata += range(start + num_children, len(items))
        self._arrays, self._metadata = _getter(arrays), _getter(metadata)
        values = self._metadata(items)
        # An id stays valid while its object lives, so each is kept or watched.
        self._ids = tuple(map(id, values))
        self._kept = [_NOT_KEPT if id(v) in anchor_ids else v for v in values]
        self._dead: list[Any] = []
        watched = (value for value in values if id(value) in anchor_ids)
        self._watchers = [weakref.ref(value, self._dead.append) for value in watched]
        self.is_sound = not any(map(_can_change_or_die, values))

    def arrays_of(self, items: list[Any]) -> Sequence[Any] | None:
        """What stands where the arrays stood, if all else in the call is the same."""
        for index, cls, by_dict, length, get, end in self._steps:
            node = items[index]
            if type(node) is not cls:
                return None
            if by_dict:
                node = _raw_attribute(node, "__dict__")
            if length is not None and len(node) != length:
                return None
            try:
                items += get(node)
            except KeyError:
                return None
            if len(items) != end:
                return None
        values = self._metadata(items)
        ids = tuple(map(id, values))
        if ids != self._ids:
            pairs = compress(zip(self._kept, values), map(operator.ne, ids, self._ids))  # noqa: B905
            if not all(same(old, new) for old, new in pairs):
                return None
        return None if self._dead else self._arrays(items)


def _can_change_or_die(value: Any) -> bool:
    content = value.value if isinstance(value, Box) else value
    return type(value) is types.MethodType or detach(content) is not content


def guard_for(
    call: Sequence[Any], arrays: Sequence[Any], anchor_ids: Collection[int]
) -> Guard | None:
    """Make a guard, if it finds in this call the very arrays that JAX found."""
    try:
        guard = Guard(call, anchor_ids)
    except KeyError:  # a module with a field that was never set
        return None
    found = guard.arrays_of(list(call)) or ()
    agrees = list(map(id, found)) == list(map(id, arrays))
    return guard if guard.is_sound and agrees else None
