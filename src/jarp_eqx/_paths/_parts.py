"""The one walk over a tree, which gives each part its dotted path.

`parts` lists every part with its path and what its class declares about it, and
`with_changes` rebuilds a tree from that list.
"""

import collections
import dataclasses
import functools
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.tree_util as jtu
from jaxtyping import PyTree

from jarp_eqx._constraints._bounds import Bounds, Transform
from jarp_eqx._internals import state_entry_path
from jarp_eqx._partition._arrays import flatten, is_shaped
from jarp_eqx._partition._metadata import Box
from jarp_eqx._partition._optree import SORTED_DICTS, flatten_node
from jarp_eqx._partition._skeleton import module_fields

Role = Literal["array", "static", "auto", "plain"]

RAW = "raw"  # the ending of a key in `params` whose value is not in natural units


@dataclasses.dataclass(eq=False)
class Declared:
    """What a marker says about a field. The field's converter is one of these.

    Attributes:
        stated: Which of the options below were written. A subclass inherits the others.
    """

    role: Role
    stated: Collection[str] = ()
    trainable: bool = True
    bounds: Bounds | None = None
    transform: Transform | None = None

    @property
    def constrains(self) -> bool:
        return not (self.trainable and self.bounds is None and self.transform is None)


def _markers(cls: type, name: str) -> list[Declared]:
    """The markers that a class and its bases give one field, the most derived last."""
    tables = (vars(base).get("__dataclass_fields__", {}) for base in cls.__mro__[::-1])
    converters = (x[name].metadata.get("converter") for x in tables if name in x)
    return list(dict.fromkeys(x for x in converters if isinstance(x, Declared)))


@functools.lru_cache(maxsize=1024)
def declared_by(cls: type) -> Mapping[str, Declared]:
    """The marked fields of a class by name, with the options that they inherit.

    A dataclass takes each field whole from one class, and so would lose those.
    """
    by_name = {}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        own, markers = field.metadata.get("converter"), _markers(cls, field.name)
        if own in markers:
            by_name[field.name] = own
        if markers and not field.metadata.get("static"):
            options = {name: getattr(x, name) for x in markers for name in x.stated}
            # A field that is declared again without a marker takes its base's.
            base = by_name.get(field.name, markers[-1])
            merged = dataclasses.replace(base, **options)
            if own in markers or merged.constrains:
                by_name[field.name] = merged
    return by_name


class NoWeights:
    """The base of our own PyTrees whose arrays are all fixed, such as `Builder`."""

    __slots__ = ()


@functools.lru_cache(maxsize=1024)
def _holds_no_weights(cls: type) -> bool:
    """Whether this is a class for arrays that are not to be trained."""
    if issubclass(cls, NoWeights | eqx.nn.State | eqx.nn.StateIndex):
        return True
    # paramax is no dependency of ours, so its wrapper is known by name.
    return any(
        base.__name__ == "NonTrainable" and base.__module__.startswith("paramax")
        for base in cls.__mro__
    )


@functools.lru_cache(maxsize=1024)
def constrains_a_field(cls: type) -> bool:
    """Whether a class fixes, bounds or transforms a field.

    If no class in a tree does, callers can skip the walk.
    """
    markers = declared_by(cls).values()
    return _holds_no_weights(cls) or any(marker.constrains for marker in markers)


@functools.lru_cache(maxsize=1024)
def hidden_fields(cls: type) -> frozenset[str]:
    """The names of the fields that a class, or any of its bases, gives `repr=False`."""
    bases = filter(dataclasses.is_dataclass, cls.__mro__)
    fields = (field for base in bases for field in dataclasses.fields(base))
    return frozenset(field.name for field in fields if not field.repr)


def path_text(keys: jtu.KeyPath) -> str:
    return jtu.keystr(keys, simple=True, separator=".")


def child_path(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def below(path: str, keys: jtu.KeyPath) -> str:
    """The path of what lies at one of JAX's key paths below `path`."""
    return child_path(path, path_text(keys)) if keys else path


def shown(path: str) -> str:
    return path or "<root>"


def same_path(path: str) -> ValueError:
    return ValueError(
        f"Two parts of the tree have the path {path!r}. Rename the dict key that has "
        "a dot in it."
    )


# The name of what a registered class, other than a dataclass, keeps in its treedef.
OWN_DATA = "<static>"


class StaticValue:
    """Metadata that a node keeps in its treedef and not among its leaves."""

    def __init__(self, value: object) -> None:
        self.value = value


def unwrap(child: object) -> PyTree:
    return child.value if isinstance(child, StaticValue) else child


def children(node: PyTree, is_fresh: bool = False) -> dict[Hashable, PyTree] | None:
    """A node's children and static values by name, or `None` for a leaf.

    A node `is_fresh` if it was just flattened, and so has noticed any change in place.
    """
    cls = type(node)
    if not jtu.is_tree_node(cls):
        return None
    if cls in SORTED_DICTS or cls is collections.OrderedDict:
        return node
    if eqx.Module in cls.__mro__:  # far quicker than `isinstance` on an ABC
        return _module_children(node, is_fresh)
    return _registered_children(node)


def _module_children(module: eqx.Module, is_fresh: bool) -> dict[Hashable, PyTree]:
    state = object.__getattribute__(module, "__dict__") if is_fresh else vars(module)
    by_name: dict[Hashable, PyTree] = {}
    for name, is_static in module_fields(type(module)).items():
        stored = state.get(name)
        if isinstance(stored, Box) and not stored.is_nested:
            by_name[name] = StaticValue(stored.value)  # reading the field may copy it
        elif is_static or name not in state or isinstance(stored, Box):
            by_name[name] = StaticValue(getattr(module, name, ...))
        else:
            by_name[name] = stored
    return by_name


def _registered_children(node: PyTree) -> dict[Hashable, PyTree]:
    keyed, own_data = jtu.flatten_one_level_with_keys(node)
    keyed = list(keyed)
    names: Sequence[Any] = [path_text((key,)) for key, _ in keyed]
    if isinstance(node, eqx.nn.State):
        # Its entries go by their layers' paths, since their order may change.
        names = [state_entry_path(node, i) or name for i, name in enumerate(names)]
    if len(set(names)) < len(names):
        # JAX 0.10 gives all of a named tuple's fields the first one's key.
        names = getattr(node, "_fields", range(len(names)))
    values = (child for _, child in keyed)
    by_name: dict[Any, PyTree] = dict(zip(names, values, strict=True))
    fields = dataclasses.fields(node) if dataclasses.is_dataclass(node) else ()
    if fields and by_name.keys() <= {field.name for field in fields}:
        static = [field.name for field in fields if field.name not in by_name]
        by_name |= {name: StaticValue(getattr(node, name, ...)) for name in static}
    elif own_data is not None and own_data is not type(node):
        by_name[OWN_DATA] = StaticValue(own_data)
    return by_name


class Part(NamedTuple):
    """A node, a leaf, a static field, or something inside a static field.

    Attributes:
        path: Its dotted path.
        value: The part itself.
        parent: The index of its parent in the list of parts; -1 for the root.
        depth: How many nodes lie above it.
        name: What its parent calls it.
        declared: Its marker, if it is a marked field.
        is_node: Whether what it holds follows it in the list.
        in_metadata: Whether a static field holds it, so that JAX does not see it.
        is_hidden: Whether it lies in a `repr=False` field. No text may show its value.
        is_fixed_field: Whether its parent says that it is not to be trained.
        is_fixed: Whether it is such a field, or lies in one.
    """

    path: str
    value: Any
    parent: int
    depth: int
    name: Hashable
    declared: Declared | None
    is_node: bool
    in_metadata: bool
    is_hidden: bool
    is_fixed_field: bool
    is_fixed: bool

    @property
    def is_leaf(self) -> bool:
        """Whether it is among the tree's leaves for JAX."""
        return not (self.is_node or self.in_metadata)

    @property
    def is_array(self) -> bool:
        """Whether it is a leaf that is an array, or stands for one."""
        return self.is_leaf and is_shaped(self.value)


_LARGE = 256  # items in a collection that is metadata


def never(path: str, node: PyTree) -> bool:
    return False


def is_small(path: str, node: PyTree) -> bool:
    return not isinstance(node, dict | list | tuple) or len(node) <= _LARGE


def holds_nodes(path: str, node: PyTree) -> bool:
    """Whether a field of some class could lie in this node."""
    if is_small(path, node):
        return True
    items = node.values() if isinstance(node, dict) else node
    return any(map(jtu.is_tree_node, set(map(type, items)) - {type(None)}))


def parts(
    tree: PyTree,
    path: str = "",
    *,
    opens: Callable[[str, PyTree], bool] = is_small,
    as_written: bool = False,
) -> list[Part]:
    """List each node of a tree, followed by all that it holds.

    Args:
        tree: Any PyTree.
        path: The path of the tree itself.
        opens: Whether to look inside a node that is metadata, which may be huge.
        as_written: Whether dicts keep their order, and a registered class shows its
            `OWN_DATA`. Otherwise the leaves come in JAX's order.
    """
    flatten(tree)  # refuses a cycle
    inside = children(tree, is_fresh=True)
    is_node = inside is not None
    root = Part(path, tree, -1, 0, "", None, is_node, False, False, False, False)
    listed: list[Part] = []
    pending = [(root, inside)]
    while pending:
        part, inside = pending.pop()
        listed.append(part)
        if not inside:
            continue
        names: list[Any] = [name for name in inside if as_written or name != OWN_DATA]
        if type(part.value) in SORTED_DICTS and not (part.in_metadata or as_written):
            names.sort()
        for name in reversed(names):
            pending.append(_child(part, len(listed) - 1, name, inside[name], opens))
    return listed


def _child(
    parent: Part,
    parent_index: int,
    name: Any,
    stored: PyTree,
    opens: Callable[[str, PyTree], bool],
) -> tuple[Part, dict[Hashable, PyTree] | None]:
    """The part for one child of a node, and that child's own children."""
    owner, path, value = (
        type(parent.value),
        child_path(parent.path, name),
        unwrap(stored),
    )
    in_metadata = parent.in_metadata or type(stored) is StaticValue
    is_closed = in_metadata and not opens(path, value)
    inside = None if is_closed else children(value, is_fresh=not in_metadata)
    declared = declared_by(owner).get(name)
    is_fixed_field = not declared.trainable if declared else _holds_no_weights(owner)
    part = Part(
        path,
        value,
        parent_index,
        parent.depth + 1,
        name,
        declared,
        is_node=inside is not None,
        in_metadata=in_metadata,
        is_hidden=parent.is_hidden or name in hidden_fields(owner),
        is_fixed_field=is_fixed_field,
        is_fixed=parent.is_fixed or is_fixed_field,
    )
    return part, inside


def subtree(all_parts: Sequence[Part], index: int) -> range:
    """The indices of a part and of all that is below it."""
    depth, end = all_parts[index].depth, index + 1
    while end < len(all_parts) and all_parts[end].depth > depth:
        end += 1
    return range(index, end)


def leaf_parts(all_parts: Iterable[Part]) -> list[Part]:
    return [part for part in all_parts if part.is_leaf]


def leaf_paths(tree: PyTree) -> list[str]:
    return [part.path for part in parts(tree, opens=never) if part.is_leaf]


def marked_fields(
    all_parts: Sequence[Part], part: Part
) -> Iterator[tuple[Part, Declared]]:
    """The marked fields that a part is, or lies in, from the innermost out."""
    while part.parent >= 0:
        if part.declared is not None:
            yield part, part.declared
        part = all_parts[part.parent]


# Gives a copy of a module with new values for some of its fields.
ChangeModule = Callable[[eqx.Module, dict[str, Any]], eqx.Module]


def with_changes(
    all_parts: Sequence[Part], new: Mapping[int, object], change_module: ChangeModule
) -> PyTree:
    """Give the tree with `new` values for the parts at some indices.

    Each node above a change is rebuilt once, and the others are shared.
    """
    changes: dict[int, dict[Any, object]] = collections.defaultdict(dict)
    for index in reversed(range(len(all_parts))):
        part = all_parts[index]
        if index in new:
            changes[part.parent][part.name] = new[index]
        elif index in changes:
            in_order = dict(reversed(changes[index].items()))
            try:
                rebuilt = _rebuild(part.value, in_order, change_module)
            except Exception as error:
                if part.path:
                    kind = type(part.value).__name__
                    error.add_note(f"That is the {kind} at {part.path}.")
                raise
            changes[part.parent][part.name] = rebuilt
    return changes[-1].get("", all_parts[0].value)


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
    _, one_level = flatten_node(node)
    rebuilt = one_level.unflatten(
        changes.get(name, child)
        for name, child in inside.items()
        if type(child) is not StaticValue
    )
    if hasattr(type(rebuilt), "__check_init__"):  # as a `Builder` has
        rebuilt.__check_init__()
    return rebuilt
