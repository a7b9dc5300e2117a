"""Every part of a tree with its path, and a copy with some of the parts changed."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
from jaxtyping import PyTree

from jarp_eqx.tree._bridge import flatten_node
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._declared import Declared, declared_by
from jarp_eqx.tree._walk import OWN_DATA, StaticValue, child_path, children, unwrap

_UNORDERED = (dict, collections.defaultdict)

ChangeModule = Callable[[eqx.Module, dict[str, Any]], eqx.Module]


class Part(NamedTuple):
    """A node, a leaf, a static field, or something inside a static field."""

    path: str
    value: Any
    parent: int  # its place in the list of parts; -1 for the root
    depth: int
    name: Hashable  # what its parent calls it
    declared: Declared | None  # if it is a marked field
    is_node: bool
    in_metadata: bool  # JAX does not see it, since a static field holds it

    @property
    def is_leaf(self) -> bool:
        """Whether it is among the tree's leaves for JAX."""
        return not (self.is_node or self.in_metadata)


def parts(tree: PyTree, path: str = "") -> list[Part]:
    """List each node before what it holds, with the leaves in JAX's order."""
    flatten(tree)  # refuses a cycle
    found: list[Part] = []
    pending: list[tuple[Any, ...]] = [(path, tree, -1, 0, "", None, False)]
    while pending:
        path, node, parent, depth, name, declared, in_metadata = pending.pop()
        inside = children(node)
        is_node = inside is not None
        found.append(
            Part(path, node, parent, depth, name, declared, is_node, in_metadata)
        )
        if inside:
            marked = declared_by(type(node))
            is_sorted = type(node) in _UNORDERED and not in_metadata
            pending += [
                (
                    *(
                        child_path(path, key),
                        unwrap(inside[key]),
                        len(found) - 1,
                        depth + 1,
                        key,
                    ),
                    marked.get(key),  # pyright: ignore[reportArgumentType]
                    in_metadata or type(inside[key]) is StaticValue,
                )
                for key in reversed(sorted(inside) if is_sorted else inside)  # pyright: ignore[reportArgumentType]
                if key is not OWN_DATA
            ]
    return found


def leaf_parts(found: Iterable[Part]) -> list[Part]:
    return [part for part in found if part.is_leaf]


def marked_fields(found: Sequence[Part], part: Part) -> Iterator[tuple[Part, Declared]]:
    """The marked fields that a part is, or lies in, from the innermost out."""
    while part.parent >= 0:
        if part.declared is not None:
            yield part, part.declared
        part = found[part.parent]


def fixed_fields(found: Sequence[Part], part: Part) -> list[Part]:
    return [
        field
        for field, declared in marked_fields(found, part)
        if not declared.trainable
    ]


def with_changes(
    found: Sequence[Part], new: Mapping[int, object], change_module: ChangeModule
) -> PyTree:
    """Give the tree with `new` values for some of its parts, by their places.

    Each node above a change is rebuilt once, and the others are shared.
    """
    changes: dict[int, dict[Any, object]] = collections.defaultdict(dict)
    for index in reversed(range(len(found))):
        part = found[index]
        if index in new:
            value = new[index]
        elif index not in changes:
            continue
        else:
            try:
                value = _rebuild(
                    part.value, dict(reversed(changes[index].items())), change_module
                )
            except Exception as error:
                if part.path:
                    error.add_note(
                        f"That is the {type(part.value).__name__} at {part.path}."
                    )
                raise
        changes[part.parent][part.name] = value
    return changes[-1].get("", found[0].value)


def _rebuild(
    node: PyTree, changes: dict[Any, object], change_module: ChangeModule
) -> PyTree:
    if isinstance(node, eqx.Module):
        return change_module(node, changes)
    inside = children(node) or {}
    if inside is node:  # a dict, which keeps its order this way
        return node | changes
    if any(type(inside[name]) is StaticValue for name in changes):
        return dataclasses.replace(node, **changes)
    _, one_level, _ = flatten_node(node)
    return one_level.unflatten(
        changes.get(name, child)
        for name, child in inside.items()
        if type(child) is not StaticValue
    )
