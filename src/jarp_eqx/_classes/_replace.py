"""`replace`, and the checks of a module that is new or has been changed."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.tree_util import is_tree_node
from jaxtyping import PyTree

from jarp_eqx._core._arrays import flatten, is_shaped, one_member
from jarp_eqx._core._bounds import check_bounds
from jarp_eqx._core._metadata import Box
from jarp_eqx._core._paths import (
    Patterns,
    constrains_a_field,
    declared_by,
    parts,
    with_changes,
)
from jarp_eqx._internals import warn
from jarp_eqx._text import described, short
from jarp_eqx._typecheck import Mismatch, checks_are_on, fields_of, on_tracers

_T = TypeVar("_T")
_M = TypeVar("_M", bound=eqx.Module)


def _values(module: eqx.Module) -> dict[str, object]:
    state, values = vars(module), {}  # quicker than reading each field
    for name in fields_of(type(module)).walks:
        value = state[name] if name in state else getattr(module, name)
        values[name] = value.value if isinstance(value, Box) else value
    return values


def _mismatch(module: eqx.Module, values: Mapping[str, object]) -> Mismatch | None:
    return fields_of(type(module)).mismatch(module, values)


def _member_mismatch(
    module: eqx.Module, values: Mapping[str, object], depths: Mapping[str, int]
) -> Mismatch | None:
    """Check fields less `depths[name]` leading axes, and shape structs as arrays."""
    leaves, spans = [], {}
    for name, value in values.items():
        own, treedef = flatten(value)
        if any(map(is_shaped, own)):
            spans[name] = treedef, slice(len(leaves), len(leaves) + len(own))
            depth = depths.get(name, 0)
            leaves += [one_member(x, depth) for x in own] if depth else own

    def check(traced: list[object]) -> Mismatch | None:
        members = {n: tree.unflatten(traced[span]) for n, (tree, span) in spans.items()}
        return _mismatch(module, {**values, **members})

    return on_tracers(check, leaves)


def _fits(module: eqx.Module, name: str, depth: int) -> bool:
    return not _member_mismatch(module, {name: getattr(module, name)}, {name: depth})


def _batch_depth(module: eqx.Module, name: str) -> int | None:
    """How many axes `vmap` put in front of a field; `None` if no count explains it."""
    value = getattr(module, name)
    if not _mismatch(module, {name: value}):
        return 0
    ranks = [len(leaf.shape) for leaf in flatten(value)[0] if is_shaped(leaf)]
    depths = range(min(ranks, default=0) + 1)
    return next((depth for depth in depths if _fits(module, name, depth)), None)


def _check_field_bounds(module: eqx.Module, names: Container[str] | None) -> None:
    cls = type(module)
    if constrains_a_field(cls):
        check_bounds(
            (declared.bounds, leaf, f"{cls.__name__}.{name}")
            for name, declared in declared_by(cls).items()
            if declared.bounds and (names is None or name in names)
            for leaf in flatten(getattr(module, name))[0]
        )


def check_new_module(module: eqx.Module) -> None:
    """Check the bounds of any module, and the annotations of one of ours."""
    _check_field_bounds(module, None)
    if not (hasattr(type(module), "__jarp_kind__") and checks_are_on()):
        return
    values = _values(module)
    if _mismatch(module, values) and (found := _member_mismatch(module, values, {})):
        raise found.error()


def check_changed_fields(
    module: eqx.Module, original: eqx.Module, changed: Mapping[str, object]
) -> None:
    """Check a changed copy, allowing for what transforms did to the original.

    `vmap` adds axes, and `eqx.partition` or `jax.tree.map` may put anything in a
    field. A new value may have the batch axes of the old one, or none.
    """
    if not checks_are_on():
        return
    # Metadata that has not changed was checked before, and binds no axis.
    state = vars(module)
    values = {
        name: value
        for name, value in _values(module).items()
        if name in changed or not isinstance(state.get(name), Box)
    }
    if not _mismatch(module, values):
        return
    depths = {name: _batch_depth(original, name) for name in values}
    kept = {n: d for n, d in depths.items() if n not in changed and d is not None}
    deepest = max((depth or 0 for depth in depths.values()), default=0)
    for name in changed:
        old = depths[name]
        has_arrays = any(map(is_shaped, flatten(getattr(original, name))[0]))
        depth = old if old is not None and has_arrays else deepest
        kept[name] = 0 if depth and _fits(module, name, 0) else depth
    # The changed fields come last, so that a clash of axes is laid at their door.
    if found := _member_mismatch(module, {name: values[name] for name in kept}, kept):
        raise found.error()


def _run_check_inits(module: eqx.Module) -> None:
    for cls in type(module).__mro__:
        check = vars(cls).get("__check_init__")
        if check := getattr(check, "written_by_user", check):
            check(module)


def _passes_check_inits(module: eqx.Module) -> bool:
    try:
        _run_check_inits(module)
    except Exception:
        return False
    return True


def _first_element(module: eqx.Module) -> eqx.Module:
    def first(leaf: PyTree) -> PyTree:
        return leaf[0] if eqx.is_array(leaf) and leaf.ndim and len(leaf) else leaf

    return jax.tree.map(first, module)


def _check_invariants(module: eqx.Module, original: eqx.Module) -> None:
    """Run `__check_init__`, on one element if the original is a batch."""
    try:
        _run_check_inits(module)
    except Exception:
        if _passes_check_inits(original):
            raise
        arrays = filter(eqx.is_array, jax.tree.leaves(original))
        for _ in range(max((array.ndim for array in arrays), default=0)):
            module, original = _first_element(module), _first_element(original)
            if _passes_check_inits(original):
                return _run_check_inits(module)
        raise


def copy_with(module: _M, values: Mapping[str, object]) -> _M:
    """Copy a module with these values stored as they are, and run none of its code."""
    fields = module.__dataclass_fields__  # pyright: ignore[reportAttributeAccessIssue]
    # Cached properties stay behind, since they were computed from the old values.
    state = {k: v for k, v in vars(module).items() if k in fields or k.startswith("__")}
    new = object.__new__(type(module))
    vars(new).update(state, **values)
    return new


def _converted(field: dataclasses.Field[Any], value: object) -> object:
    convert = field.metadata.get("converter")
    try:
        return value if convert is None else convert(value)
    except TypeError as error:
        if "expected numbers" not in str(error):
            raise
        raise TypeError(f"{error} To label the arrays, use jarp.tree.label.") from None


def _change_fields(module: _M, changes: Mapping[str, object]) -> _M:
    fields = {field.name: field for field in dataclasses.fields(module)}  # pyright: ignore[reportArgumentType]
    if unknown := changes.keys() - fields.keys():
        raise TypeError(
            f"{type(module).__name__} has no field {min(unknown)!r}; "
            f"its fields are {', '.join(fields)}."
        )
    for name, value in changes.items():
        metadata = fields[name].metadata
        is_plain_static = metadata.get("static") and "converter" not in metadata
        if is_plain_static and any(map(eqx.is_array, flatten(value)[0])):
            warn(
                f"{type(module).__name__}.{name} is static, so no transform will see "
                "the array that is put in it. Convert it with .tolist()."
            )
    new = copy_with(module, {n: _converted(fields[n], changes[n]) for n in changes})
    _check_field_bounds(new, changes)
    if hasattr(new, "__jarp_kind__"):
        check_changed_fields(new, module, changes)
    _check_invariants(new, module)
    if changes:
        _warn_of_stale_fields(
            module,
            [f.name for f in fields.values() if not f.init and f.name not in changes],
        )
    return new


def _warn_of_stale_fields(module: eqx.Module, names: Sequence[str]) -> None:
    state = vars(module)
    if stale := [
        n for n in names if any(map(eqx.is_array, jax.tree.leaves(state.get(n))))
    ]:
        warn(
            f"{type(module).__name__}.{stale[0]} is init=False, and stays as it was "
            "while other fields change. If it is computed from them, make it a "
            "@jarp.derived property. If not, give it a default in place of init=False."
        )


def _change_parts(tree: _T, rules: list[tuple[str, object]]) -> _T:
    patterns, seen = Patterns([pattern for pattern, _ in rules], "replace"), []

    def apply(tree: PyTree, path: str, after: int) -> PyTree:
        """Apply the rules that come `after` the one that put this tree in place."""
        found, new = parts(tree, path, opens=patterns.may_name_inside), {}
        paths = {part.path for part in found}
        winners: list[int | None] = []  # for each part, the rule that removes it
        for index, part in enumerate(found):
            seen.append(part.path)
            naming = [i for i in patterns.naming_part(found, part, paths) if i > after]
            winner = winners[part.parent] if index else None
            if winner is None and naming:
                winner = max(naming)
                value, is_last = rules[winner][1], winner == len(rules) - 1
                new[index] = value if is_last else apply(value, part.path, winner)
            # A later rule has to match in the new value, where it would have effect.
            patterns.matched.update(i for i in naming if i <= (winner or 0))
            winners.append(winner)
        if after < 0:
            patterns.require_matches(seen)
        return with_changes(found, new, _change_fields)

    return apply(tree, "", -1)


def replace(
    obj: _T, changes: Mapping[str, object] | None = None, /, **fields: object
) -> _T:
    """Return a copy of a tree with some parts changed, at any depth.

    Each module on the way runs its converters and checks, on all its changes at once.
    Its `__init__` and `__post_init__` do not run. It may be a batch made by `vmap`.
    It warns if it leaves an `init=False` array as it was.

    Args:
        obj: Any PyTree.
        changes: New values by pattern, as in [`find`][jarp_eqx.tree.find], for static
            fields too. Where patterns overlap, the later one wins.
        **fields: New values for the fields of `obj` itself, if it is a module.

    Raises:
        ValueError: If a pattern matches nothing.

    Examples:
        >>> layer = eqx.nn.Dropout(0.5)
        >>> jarp.replace(layer, p=0.1)
        Dropout(p=0.1, inference=False)
        >>> jarp.replace({"layers": [layer]}, {"**.inference": True})
        {'layers': [Dropout(p=0.5, inference=True)]}
    """
    if changes is None and isinstance(obj, eqx.Module):
        return _change_fields(obj, fields)
    if not isinstance(changes, Mapping | None):
        raise TypeError(
            'replace takes new values by pattern, as in {"blocks.*.heads": 4}, or by '
            f"keyword; got {described(changes)}."
        )
    if not isinstance(obj, eqx.Module) and (fields or not is_tree_node(type(obj))):
        raise TypeError(
            f"replace takes an Equinox module, or any PyTree with a dict of patterns; "
            f"got {short(obj)}. For a plain dataclass, use dataclasses.replace."
        )
    return _change_parts(obj, [*(changes or {}).items(), *fields.items()])
