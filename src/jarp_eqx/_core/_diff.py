"""Whether two trees match, and the differences between them that matter to a trace."""

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from jaxtyping import PyTree

from jarp_eqx._core._arrays import abstract, flatten, is_shaped
from jarp_eqx._core._metadata import fingerprint, has_parts, named_parts, same
from jarp_eqx._core._paths import StaticValue, child_path, children, shown, unwrap
from jarp_eqx._core._skeleton import ARRAY_TYPES, Skeleton, node_key, roles_of
from jarp_eqx._text import short

_DEFINED_AGAIN = (
    "; the class {} was defined again, as when a notebook cell is run twice, so "
    "build the older object anew"
)


class Difference(NamedTuple):
    """One place where two trees differ. As text, it is the core of many errors."""

    path: str
    kind: Literal["structure", "shape", "dtype", "weak type", "metadata"]
    left: object
    right: object

    def __str__(self) -> str:
        if self.kind in ("structure", "metadata"):
            sides = map(_outline, (self.left, self.right))
        else:
            sides = map(str, (self.left, self.right))
        left, right = sides
        text = f"{shown(self.path)}: {self.kind} differs, {left} vs {right}"
        kinds = [x if isinstance(x, type) else type(x) for x in (self.left, self.right)]
        if kinds[0] is not kinds[1] and _full_name(kinds[0]) == _full_name(kinds[1]):
            return text + _DEFINED_AGAIN.format(kinds[0].__name__)
        if left != right:
            return text
        if callable(self.right) or type(self.right).__eq__ is object.__eq__:
            advice = "so create it once and reuse it"
            return f"{text}; they look alike but are different objects, {advice}"
        if type(self.left) is not type(self.right):
            return f"{text} ({type(self.left).__name__} vs {type(self.right).__name__})"
        return f"{text}, in a part that is not shown"


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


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


def _metadata_differences(path: str, a: PyTree, b: PyTree) -> Iterator[Difference]:
    inside = []
    if type(a) is type(b) and has_parts(type(a)):
        in_a, in_b = named_parts(a), named_parts(b)
        if same(list(in_a), list(in_b)):
            inside = [k for k in in_a if k in in_b and not same(in_a[k], in_b[k])]
        for key in inside:
            yield from _metadata_differences(
                child_path(path, key), in_a[key], in_b[key]
            )
    if not inside:
        yield Difference(path, "metadata", a, b)


def _leaf_differences(path: str, a: PyTree, b: PyTree) -> Iterator[Difference]:
    if is_shaped(a) and is_shaped(b):
        a, b = abstract(a), abstract(b)
        if a.shape != b.shape:
            yield Difference(path, "shape", a.shape, b.shape)
        if a.dtype != b.dtype:
            yield Difference(path, "dtype", a.dtype, b.dtype)
        if a.weak_type != b.weak_type:
            yield Difference(path, "weak type", a.weak_type, b.weak_type)
    elif not same(unwrap(a), unwrap(b)):
        yield from _metadata_differences(path, unwrap(a), unwrap(b))
    elif isinstance(a, StaticValue) != isinstance(b, StaticValue):
        yield Difference(path, "structure", unwrap(a), unwrap(b))


def differences(a: PyTree, b: PyTree) -> Iterator[Difference]:
    flatten((a, b))  # refuses a cycle
    pending = [("", a, b)]
    while pending:
        path, a, b = pending.pop()
        in_a, in_b = children(a), children(b)
        if in_a is None and in_b is None:
            yield from _leaf_differences(path, a, b)
        elif in_a is None or in_b is None or type(a) is not type(b):
            yield Difference(path, "structure", unwrap(a), unwrap(b))
        else:
            if not _same_layout(a, b, in_a, in_b):
                yield Difference(path, "structure", a, b)
            shared = [key for key in reversed(in_a) if key in in_b]
            pending += [(child_path(path, key), in_a[key], in_b[key]) for key in shared]


def match(
    skeleton: Skeleton,
    tree: PyTree,
    stands_for_array: Callable[[Any], bool],
    *,
    allows_none: bool = False,
) -> tuple[list[Any], list[int]] | None:
    """The one rule for whether a tree has the form of a skeleton.

    Returns:
        `None` if the nodes differ. Otherwise the leaves, and the positions of those
            that are other metadata, or that cannot stand for an array. With
            `allows_none`, `None` is a leaf that fits anywhere.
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
