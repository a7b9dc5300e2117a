"""`replace`: a changed copy of a tree, in which each changed module is checked."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeVar

import equinox as eqx
import jax
from jax.tree_util import is_tree_node
from jaxtyping import PyTree

from jarp_eqx._classes._checks import check_changed_fields
from jarp_eqx._frames import user_frame
from jarp_eqx._text import described, short
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._parts import parts, with_changes
from jarp_eqx.tree._patterns import Patterns

_T = TypeVar("_T")
_M = TypeVar("_M", bound=eqx.Module)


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
            warnings.warn(
                f"{type(module).__name__}.{name} is static, so no transform will see "
                "the array that is put in it. Convert it with .tolist().",
                stacklevel=user_frame()[1],
            )
    converters = {name: fields[name].metadata.get("converter") for name in changes}
    new = copy_with(
        module,
        {
            n: c(changes[n]) if c is not None else changes[n]
            for n, c in converters.items()
        },
    )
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
        warnings.warn(
            f"{type(module).__name__}.{stale[0]} is init=False, and stays as it was "
            "while other fields change. If it is computed from them, make it a "
            "@jarp.derived property. If not, give it a default in place of init=False.",
            stacklevel=user_frame()[1],
        )


def _change_parts(tree: _T, rules: list[tuple[str, object]]) -> _T:
    patterns, seen = Patterns([pattern for pattern, _ in rules], "replace"), []

    def apply(tree: PyTree, path: str, after: int) -> PyTree:
        """Apply the rules that come `after` the one that put this tree in place."""
        found, new = parts(tree, path), {}
        winners: list[int | None] = []  # for each part, the rule that removes it
        for index, part in enumerate(found):
            seen.append(part.path)
            naming = [i for i in patterns.naming(part.path) if i > after]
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
