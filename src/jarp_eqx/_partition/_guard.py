"""Recognise a tree like one seen before, and pick out its leaves without flattening.

Flattening modules and computing a key is most of a warm call's overhead. A guard is
straight-line Python written for one tree. For `{"w": array, "unit": "m"}` it is:

    def guard(v0):
        if type(v0) is not c0 or len(v0) != 2: return
        v1 = v0['unit']
        v2 = v0['w']
        if v1 is not c1 and leaf_key(v1) != c2: return
        return (v2,), (v1,)

It can only confirm. If it returns `None`, the caller flattens as usual.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any, cast

import equinox as eqx
from jax.tree_util import flatten_one_level, is_tree_node
from jaxtyping import PyTree

from jarp_eqx._partition._metadata import Box, can_change, fingerprint
from jarp_eqx._partition._skeleton import ARRAY_TYPES, anchors, leaf_key, module_fields

# Gives the leaves that stand where the arrays were, unchecked, and the metadata leaves.
Guard = Callable[[PyTree], tuple[tuple[Any, ...], tuple[Any, ...]] | None]


class _Source:
    """The lines of a guard, and the constants that they name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.names: dict[str, Any] = {
            "raw": object.__getattribute__,
            "one_level": flatten_one_level,
            "leaf_key": leaf_key,
            "fingerprint": fingerprint,
        }
        self._numbers = itertools.count(1)

    def constant(self, value: object) -> str:
        self.names[name := f"c{len(self.names)}"] = value
        return name

    def variable(self, expression: str) -> str:
        self.lines.append(f"{(name := f'v{next(self._numbers)}')} = {expression}")
        return name

    def refuse(self, condition: str) -> None:
        self.lines.append(f"if {condition}: return")

    def require_same(self, name: str, value: object, is_leaf: bool = False) -> None:
        key = leaf_key if is_leaf else fingerprint
        differs = f"{key.__name__}({name}) != {self.constant(key(value))}"
        # The guard must not keep these alive, so it knows them by id.
        watched = anchors(value) if is_leaf else ()
        if len(watched) == 1:
            self.refuse(f"id({name}) != {id(value)}")
        elif watched or can_change(value):
            self.refuse(differs)
        else:
            self.refuse(f"{name} is not {self.constant(value)} and {differs}")

    def open(self, name: str, node: Any) -> list[tuple[str, object]]:
        """Write the lines that check one node, and give its children with names."""
        cls = type(node)
        self.refuse(f"type({name}) is not {self.constant(cls)}")
        if isinstance(node, eqx.Module):
            return self._open_module(name, node)
        if cls is dict and set(map(type, node)) <= {str}:
            keys = sorted(node)
        elif cls is tuple or cls is list:
            keys = range(len(node))
        else:
            children, data = flatten_one_level(node)
            pair = self.variable(f"one_level({name})")
            self.require_same(f"{pair}[1]", data)
            name, node = self.variable(f"list({pair}[0])"), list(children)
            keys = range(len(node))
        self.refuse(f"len({name}) != {len(keys)}")
        return [(self.variable(f"{name}[{key!r}]"), node[key]) for key in keys]

    def _open_module(self, name: str, module: Any) -> list[tuple[str, object]]:
        state = vars(module)
        # Reading `__dict__` the slow way lets a module renew a box that was changed.
        is_slow = any(isinstance(v, Box) and can_change(v) for v in state.values())
        name = self.variable(f"vars({name})" if is_slow else f"raw({name}, '__dict__')")
        self.refuse(f"len({name}) != {len(state)}")
        fields = module_fields(type(module))
        children = [key for key, is_static in fields.items() if not is_static]
        static = [key for key, is_static in fields.items() if is_static]
        # Equinox also keeps a wrapper's `__name__` and the like in the treedef.
        static += [key for key in state if key.startswith("__")]
        for key in static:
            self.require_same(self.variable(f"{name}[{key!r}]"), state[key])
        return [(self.variable(f"{name}[{key!r}]"), state[key]) for key in children]


def _in_order(leaves: list[tuple[tuple[int, ...], str]]) -> str:
    """The source of a tuple of these variables, in JAX's order of leaves."""
    return "(" + "".join(f"{name}, " for _, name in sorted(leaves)) + ")"


def guard_for(tree: PyTree) -> Guard | None:
    """Write the guard of a tree. It is valid while its leaves' `anchors` are alive."""
    source, arrays, metadata = _Source(), [], []
    # Breadth first, so that a changed argument is noticed before a model is opened.
    pending: collections.deque[tuple[tuple[int, ...], str, object]]
    pending = collections.deque([((), "v0", tree)])
    while pending:
        position, name, node = pending.popleft()
        if isinstance(node, ARRAY_TYPES):
            arrays.append((position, name))
        elif node is None or isinstance(node, Box):
            source.require_same(name, node)
        elif not is_tree_node(type(node)):
            source.require_same(name, node, is_leaf=True)
            metadata.append((position, name))
        else:
            try:
                children = enumerate(source.open(name, node))
            except KeyError:  # a module with a field that was never set
                return None
            pending += [((*position, i), *child) for i, child in children]
    lines = [*source.lines, f"return {_in_order(arrays)}, {_in_order(metadata)}"]
    body = "".join(f"  {line}\n" for line in lines)
    exec(f"def guard(v0):\n try:\n{body} except KeyError: return", source.names)
    return cast(Guard, source.names.pop("guard"))
