"""Paths into a tree, and a view of its nodes that includes their static fields."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import equinox as eqx
import jax.tree_util as jtu
from jaxtyping import PyTree

from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._metadata import Box

# The name of what a registered class, other than a dataclass, keeps in its definition.
OWN_DATA = "<static>"


class StaticValue:
    """Metadata that a node keeps in its definition and not among its leaves."""

    def __init__(self, value: object) -> None:
        self.value = value


def unwrap(child: object) -> PyTree:
    return child.value if isinstance(child, StaticValue) else child


def path_text(keys: jtu.KeyPath) -> str:
    return jtu.keystr(keys, simple=True, separator=".")


def child_path(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def shown(path: str) -> str:
    return path or "<root>"


def leaf_paths(tree: PyTree) -> list[str]:
    return [path_text(keys) for keys, _ in jtu.tree_leaves_with_path(tree)]


@functools.lru_cache(maxsize=1024)
def module_fields(cls: type) -> Mapping[str, bool]:
    """The fields of a module, and whether Equinox keeps each in the treedef."""
    return {f.name: bool(f.metadata.get("static")) for f in dataclasses.fields(cls)}


def children(node: PyTree) -> dict[Hashable, PyTree] | None:
    """A node's children and static values by name, or `None` for a leaf."""
    if not jtu.is_tree_node(type(node)):
        return None
    if isinstance(node, dict) and type(node).__module__ in ("builtins", "collections"):
        return node
    if eqx.Module in type(node).__mro__:  # asking JAX takes several times as long
        state = vars(node)
        return {
            name: StaticValue(getattr(node, name, ...))
            if is_static or name not in state or isinstance(state[name], Box)
            else state[name]
            for name, is_static in module_fields(type(node)).items()
        }
    pairs, data = jtu.flatten_one_level_with_keys(node)
    found: dict[Hashable, PyTree] = {path_text((key,)): child for key, child in pairs}
    if len(found) < len(list(pairs)) and isinstance(node, tuple):
        # JAX 0.10 gives all of a named tuple's fields the first one's key.
        found = dict(zip(getattr(node, "_fields", range(len(node))), node, strict=True))
    if dataclasses.is_dataclass(node):
        names = [field.name for field in dataclasses.fields(node)]
        if found.keys() <= set(names):
            # The fields in their order, but the children among them in JAX's.
            in_order = iter(found)
            return {
                name: found[name]
                if name in found
                else StaticValue(getattr(node, str(name), ...))
                for name in (
                    next(in_order) if name in found else name for name in names
                )
            }
    if data is not None and data is not type(node):
        found[OWN_DATA] = StaticValue(data)
    return found


def leaves_and_static_values(tree: PyTree) -> Iterator[tuple[str, Any]]:
    """Yield each leaf and each `StaticValue`, with its path."""
    flatten(tree)  # refuses a cycle
    pending = [("", tree)]
    while pending:
        path, node = pending.pop()
        if (inside := children(node)) is None:
            yield path, node
        else:
            pending += [(child_path(path, k), v) for k, v in reversed(inside.items())]
