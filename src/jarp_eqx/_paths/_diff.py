"""Whether two trees match, and the differences between them that matter to a trace."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from jaxtyping import PyTree

from jarp_eqx._partition._arrays import abstract, flatten, is_shaped
from jarp_eqx._partition._metadata import fingerprint, has_parts, named_parts, same
from jarp_eqx._partition._skeleton import ARRAY_TYPES, Skeleton, node_key, roles_of
from jarp_eqx._paths._parts import (
    StaticValue,
    child_path,
    children,
    hidden_fields,
    shown,
    unwrap,
)
from jarp_eqx._text import short


class Difference(NamedTuple):
    """One place where two trees differ. As text, it is the core of many errors.

    Attributes:
        hidden_in: The path of the `repr=False` field that holds the place, if any. The
            text then shows no value, and no key inside that field.
    """

    path: str
    kind: Literal["structure", "shape", "dtype", "weak type", "metadata"]
    left: object
    right: object
    hidden_in: str | None = None

    def __str__(self) -> str:
        if self.hidden_in is not None:
            return f"{self.hidden_in}: {self.kind} differs, in a hidden field"
        write = _outline if differs_in_form(self) else str
        left, right = write(self.left), write(self.right)
        text = f"{shown(self.path)}: {self.kind} differs, {left} vs {right}"
        if name := _class_defined_again(self.left, self.right):
            return (
                f"{text}; the class {name} was defined again, as when a notebook cell "
                "is run twice, so build the older object anew"
            )
        if left != right:
            return text
        if callable(self.right) or type(self.right).__eq__ is object.__eq__:
            advice = "so create it once and reuse it"
            return f"{text}; they look alike but are different objects, {advice}"
        if type(self.left) is not type(self.right):
            return f"{text} ({type(self.left).__name__} vs {type(self.right).__name__})"
        return f"{text}, in a part that is not shown"


def _class_defined_again(*values: object) -> str | None:
    """The name of the two values' classes, if only their identity differs."""
    a, b = (x if isinstance(x, type) else type(x) for x in values)
    is_namesake = (a.__module__, a.__qualname__) == (b.__module__, b.__qualname__)
    return a.__name__ if is_namesake and a is not b else None


def _outline(node: PyTree) -> str:
    if type(node) is collections.defaultdict:
        return f"defaultdict({short(node.default_factory)}, {short(dict(node))})"
    if isinstance(node, dict):
        return f"{type(node).__name__} with keys {short(list(node))}"
    if type(node) in (list, tuple) and len(node) > 3:
        return f"{type(node).__name__} of {len(node)}, {short(node)}"
    return short(node)


def _same_layout(
    a: PyTree, b: PyTree, in_a: Iterable[Hashable], in_b: Iterable[Hashable]
) -> bool:
    collect = tuple if isinstance(a, collections.OrderedDict) else frozenset
    if collect(map(fingerprint, in_a)) != collect(map(fingerprint, in_b)):
        return False
    return type(a) is not collections.defaultdict or same(
        a.default_factory, b.default_factory
    )


def _metadata_parts(a: object, b: object) -> list[tuple[Hashable, object, object]]:
    """The parts in which two metadata values differ, if they have the same layout."""
    if type(a) is not type(b) or not has_parts(type(a)):
        return []
    in_a, in_b = named_parts(a), named_parts(b)
    if not same(list(in_a), list(in_b)):
        return []
    pairs = zip(in_a.items(), in_b.values(), strict=True)
    return [(key, x, y) for (key, x), y in pairs if not same(x, y)]


def _compare(
    a: PyTree, b: PyTree
) -> tuple[Sequence[tuple[Any, object, object]], Sequence[tuple[Hashable, Any, Any]]]:
    """Compare one level: give the differences there, and the parts to look into."""
    in_a, in_b = children(a), children(b)
    if in_a is not None and in_b is not None and type(a) is type(b):
        shared = [(key, in_a[key], in_b[key]) for key in in_a if key in in_b]
        return [] if _same_layout(a, b, in_a, in_b) else [("structure", a, b)], shared
    if is_shaped(a) and is_shaped(b):
        a, b = abstract(a), abstract(b)
        traits = [
            ("shape", a.shape, b.shape),
            ("dtype", a.dtype, b.dtype),
            ("weak type", a.weak_type, b.weak_type),
        ]
        return [(kind, x, y) for kind, x, y in traits if x != y], []
    roles_differ = isinstance(a, StaticValue) != isinstance(b, StaticValue)
    a, b = unwrap(a), unwrap(b)
    if in_a is not None or in_b is not None:
        return [("structure", a, b)], []
    if same(a, b):
        return [("structure", a, b)] if roles_differ else [], []
    inside = [(k, StaticValue(x), StaticValue(y)) for k, x, y in _metadata_parts(a, b)]
    return [] if inside else [("metadata", a, b)], inside


def differences(a: PyTree, b: PyTree) -> Iterator[Difference]:
    flatten((a, b))  # refuses a cycle
    pending: list[tuple[str, str | None, PyTree, PyTree]] = [("", None, a, b)]
    while pending:
        path, hidden_in, a, b = pending.pop()
        here, inside = _compare(a, b)
        for kind, left, right in here:
            yield Difference(path, kind, left, right, hidden_in)
        hidden = hidden_fields(type(unwrap(a)))
        for key, in_a, in_b in reversed(inside):
            inner = child_path(path, key)
            hides = hidden_in or (inner if key in hidden else None)
            pending.append((inner, hides, in_a, in_b))


def match(
    skeleton: Skeleton,
    tree: PyTree,
    stands_for_array: Callable[[Any], bool],
    *,
    allows_none: bool = False,
) -> tuple[list[Any], list[int]] | None:
    """Check whether a tree has the form of a skeleton.

    Args:
        skeleton: The form that is expected.
        tree: Any PyTree.
        stands_for_array: Whether a leaf that is no array may take the place of one.
        allows_none: Whether `None` is a leaf that fits anywhere.

    Returns:
        `None` if the nodes differ. Otherwise the leaves, and the positions of the
            leaves that do not fit.
    """
    leaves, treedef = flatten(tree)
    if treedef != skeleton.treedef:
        if not allows_none:
            return None
        try:
            leaves = skeleton.treedef.flatten_up_to(tree)
        except ValueError:
            return None
    if node_key(treedef) != skeleton.node_key:
        return None
    roles, misfits = skeleton.roles, []
    if not roles.has_metadata and roles_of(tuple(map(type, leaves))) is roles:
        return leaves, misfits
    metadata = iter(skeleton.metadata)
    for index, (leaf, is_array) in enumerate(zip(leaves, roles.is_array, strict=True)):
        if is_array:
            fits = isinstance(leaf, ARRAY_TYPES) or stands_for_array(leaf)
        else:
            fits = same(next(metadata), leaf)
        if not fits and leaf is not None:
            misfits.append(index)
    return leaves, misfits


def differs_in_form(difference: Difference) -> bool:
    return difference.kind in ("structure", "metadata")


def first_difference(
    a: PyTree, b: PyTree, counts: Callable[[Difference], bool] = differs_in_form
) -> Difference | str:
    """Say why two trees do not match, by the first difference that `counts`."""
    found = filter(counts, differences(a, b))
    return next(found, "what a node holds beside its children differs")
