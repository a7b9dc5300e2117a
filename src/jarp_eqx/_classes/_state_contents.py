"""Which parts of a tree a state dict holds, with `select=` and `exclude=` applied."""

import dataclasses
import enum
import logging
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._classes._static_record import RECORD_KEY, is_compared
from jarp_eqx._core._arrays import NUMBERS
from jarp_eqx._core._metadata import attributes_of, is_flat
from jarp_eqx._core._paths import Part, holds_nodes, parts, same_path, shown, subtree
from jarp_eqx._core._rules import DottedKey, Rule, are_rules, read_rules
from jarp_eqx._core._selection import Selection, spread
from jarp_eqx._text import short


class _Use(enum.IntEnum):
    """What loading does with a part. What is below it gets at least the same."""

    LOADED = 0  # a leaf, or what an `auto()` field holds
    COMPARED = 1  # what a static field holds, and a string in any field
    IGNORED = 2  # the same, with `compare=False` or `repr=False`


def _has_no_array_form(field: Part) -> bool:
    """Whether a field holds a setting that cannot be loaded, and so is compared.

    A `None` counts only in `auto()`. Elsewhere `eqx.filter` may have left it.
    """
    is_auto = field.declared is not None and field.declared.role == "auto"
    return isinstance(field.value, str) or (is_auto and field.value is None)


def _is_static(part: Part, parent: Part, field: dataclasses.Field[Any]) -> bool:
    if _has_no_array_form(part):
        return True
    if part.declared is not None:
        return part.declared.role == "static"
    return field.metadata.get("static") or not parent.in_metadata


def _use_of(part: Part, parent: Part, above: _Use) -> _Use:
    field = getattr(type(parent.value), "__dataclass_fields__", {}).get(part.name)
    if field is None or not (part.in_metadata or _has_no_array_form(part)):
        return above
    # The marker of a `StateIndex` is its path, which depends on what holds the model.
    if isinstance(parent.value, eqx.nn.StateIndex):
        return _Use.IGNORED
    if above is _Use.LOADED and not _is_static(part, parent, field):
        return above
    if part.is_hidden or not is_compared(field):
        return _Use.IGNORED
    return max(above, _Use.COMPARED)


def _uses(all_parts: Sequence[Part]) -> list[_Use]:
    uses = [_Use.LOADED]
    for part in all_parts[1:]:
        uses.append(_use_of(part, all_parts[part.parent], uses[part.parent]))
    return uses


def _walk(tree: PyTree) -> list[Part]:
    """The parts of a tree. A large collection is opened only if it may be saved."""
    all_parts = parts(tree, opens=holds_nodes)
    closed = {
        part.path
        for part, use in zip(all_parts, _uses(all_parts), strict=True)
        if use is _Use.LOADED and not part.is_node and _holds_numbers(part.value)
    }
    if not closed:
        return all_parts
    return parts(tree, opens=lambda path, x: path in closed or holds_nodes(path, x))


def _holds_numbers(value: object) -> bool:
    items = value.values() if isinstance(value, dict) else value
    is_collection = isinstance(value, dict | list | tuple)
    return is_collection and not set(NUMBERS).isdisjoint(map(type, items))  # pyright: ignore[reportArgumentType]


def _has_key(part: Part, use: _Use) -> bool:
    if part.is_array or (part.is_leaf and isinstance(part.value, jax.Ref)):
        return True
    # Of the static numbers, those in our own markers have keys beside the record.
    is_marked = part.declared is not None and part.declared.role != "plain"
    return type(part.value) in NUMBERS and (use is _Use.LOADED or is_marked)


# What these refer to belongs to the program, and not to one object.
_SHARED = (type, types.ModuleType, types.FunctionType, enum.Enum, logging.Logger)


def _holds_arrays(holder: object) -> bool:
    """Whether an array lies among an object's attributes and items, at any depth."""
    pending, seen = [holder], set()
    while pending:
        value = pending.pop()
        if eqx.is_array(value):
            return True
        if id(value) in seen or isinstance(value, _SHARED) or is_flat(value):
            continue
        seen.add(id(value))
        pending += attributes_of(value).values()
        if isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    return False


def _refuse_buried_arrays(part: Part, caller: str) -> None:
    """Raise if a leaf is an object that holds arrays, which JAX does not look into."""
    if _holds_arrays(part.value):
        raise TypeError(
            f"{caller}: {shown(part.path)} is a {type(part.value).__name__} that holds "
            "arrays, but it is no PyTree, so they cannot be reached. Derive the class "
            "from jarp.Module, or decorate it with jax.tree_util.register_dataclass. "
            "To leave it out, name it in exclude=."
        )


def _read_selection(given: object) -> list[Rule] | None:
    is_rules = isinstance(given, Mapping | Iterator) or are_rules(given)
    return read_rules(given, "select= or exclude=") if is_rules else None


def _covered(all_parts: Sequence[Part], selection: Selection, subject: str) -> set[int]:
    """The indices of all the parts that a selection covers, fixed ones included."""
    covered: set[int] = set()
    for _, match, value in spread(all_parts, selection, subject, _read_selection):
        if not isinstance(value, bool | np.bool_ | None):
            raise TypeError(
                f"{subject} takes patterns, classes, predicates or a tree of bools, "
                f"but has {short(value)} for {shown(match.path)}."
            )
        change = covered.update if value else covered.difference_update
        change(subtree(all_parts, match.position))
    return covered


def _with_ancestors(all_parts: Sequence[Part], indices: Iterable[int]) -> set[int]:
    marked = set(indices)
    for index in reversed(range(1, len(all_parts))):
        if index in marked:
            marked.add(all_parts[index].parent)
    return marked


def _metadata_beside(all_parts: Sequence[Part], chosen: set[int]) -> Iterator[int]:
    """The numbers and static values of each module that holds a chosen part."""
    holders = _with_ancestors(all_parts, chosen)
    leaves = (index for index, part in enumerate(all_parts) if part.is_leaf)
    with_leaves = _with_ancestors(all_parts, leaves)
    # A module without leaves, such as a configuration, belongs to the one above it.
    owners = [-1]
    for index, part in enumerate(all_parts[1:], start=1):
        is_module = isinstance(all_parts[part.parent].value, eqx.Module)
        is_owner = is_module and part.parent in with_leaves
        owners.append(part.parent if is_owner else owners[part.parent])
        is_weight = part.is_array or isinstance(part.value, jax.Ref)
        if owners[index] in holders and not is_weight:
            yield index


def _part_for_key(root: Part, key: str) -> Part:
    """Stands for a key that only the state has, so that patterns can name it."""
    name = DottedKey(key)
    name.segments = tuple((piece, False) for piece in key.split("."))
    return root._replace(
        path=key, name=name, value=..., parent=0, depth=1, in_metadata=True
    )


def _only_patterns(selection: Selection) -> bool:
    many = isinstance(selection, list | tuple | set | frozenset)
    return all(isinstance(x, str) for x in (selection if many else [selection]))


class Contents(NamedTuple):
    """What is to be saved or loaded.

    Attributes:
        all_parts: The parts of the tree.
        keys: For each chosen key, the index of its part.
        static: The chosen static values, by path.
        has_values: Whether the whole tree has anything to load.
        unexpected: The keys of the state that are in the choice, but not in the tree.
        records: The keys of the state's records of static values, unless excluded.
    """

    all_parts: list[Part]
    keys: dict[str, int]
    static: dict[str, Any]
    has_values: bool
    unexpected: list[str]
    records: list[str]


def contents(
    tree: PyTree,
    select: Selection,
    exclude: Selection,
    caller: str,
    state_keys: Sequence[str],
) -> Contents:
    """Apply a choice to a tree, and to those of the `state_keys` that it lacks."""
    all_parts = _walk(tree)
    uses = _uses(all_parts)
    with_key = [i for i, part in enumerate(all_parts) if _has_key(part, uses[i])]
    known = {all_parts[index].path for index in with_key}
    only_in_state = (key for key in state_keys if key not in known)
    foreign = dict(enumerate(only_in_state, start=len(all_parts)))
    nameable = all_parts + [_part_for_key(all_parts[0], k) for k in foreign.values()]
    records = {index for index, key in foreign.items() if key.endswith(RECORD_KEY)}

    chosen = set(range(len(nameable)))
    if select is not None:
        chosen = _covered(nameable, select, f"{caller}(select=)")
        chosen.update(_metadata_beside(all_parts, chosen), records)
        if not _only_patterns(select):  # no class or predicate can judge a bare key
            chosen.update(foreign)
    if exclude is not None:
        chosen -= _covered(nameable, exclude, f"{caller}(exclude=)")

    keys, static = {}, {}
    for index, part in enumerate(all_parts):
        if index not in chosen or uses[index] is _Use.IGNORED:
            continue
        if _has_key(part, uses[index]):
            if part.path in keys:
                raise same_path(part.path)
            keys[part.path] = index
        elif uses[index] is _Use.LOADED and not part.is_node:
            _refuse_buried_arrays(part, caller)
        is_field = dataclasses.is_dataclass(all_parts[part.parent].value)
        if uses[index] is _Use.COMPARED and is_field:
            static[part.path] = part.value
    return Contents(
        all_parts,
        keys,
        static,
        has_values=any(uses[index] is _Use.LOADED for index in with_key),
        unexpected=[foreign[i] for i in sorted((chosen & foreign.keys()) - records)],
        records=[foreign[index] for index in sorted(records & chosen)],
    )
