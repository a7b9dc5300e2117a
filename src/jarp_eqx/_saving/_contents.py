"""Which parts of a tree a state dict holds, with `select=` and `exclude=` applied."""

import dataclasses
import enum
import logging
import types
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import is_tree_node
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import NUMBERS, is_shaped
from jarp_eqx._partition._metadata import attributes_of, is_flat
from jarp_eqx._paths._parts import (
    Part,
    children,
    holds_nodes,
    parts,
    same_path,
    shown,
    subtree,
    unwrap,
)
from jarp_eqx._paths._rules import DottedKey
from jarp_eqx._paths._selection import Selection, spread
from jarp_eqx._saving._static_record import RECORD_KEY, is_plain
from jarp_eqx._text import short


class _Use(enum.IntEnum):
    """What loading does with a part. What is below it gets at least the same."""

    LOADED = 0  # a leaf, or what an `auto()` field holds
    COMPARED = 1  # what a static field holds, and a setting that no array can hold
    IGNORED = 2  # the same, with `compare=False` or `repr=False`


def _holds_numbers(value: object) -> bool:
    inside = map(unwrap, (children(value) or {}).values())
    return type(value) in NUMBERS or any(map(_holds_numbers, inside))


def _is_static(part: Part, parent: Part, field: dataclasses.Field[Any] | None) -> bool:
    if part.declared is not None and part.declared.role in ("static", "auto"):
        return part.declared.role == "static"
    if field is None:
        return False
    return field.metadata.get("static") or (part.in_metadata and not parent.in_metadata)


def _has_no_array_form(part: Part) -> bool:
    """Whether no key can store a value, so that it can only be compared.

    A function or `None` among the data does not count, since `eqx.filter` swaps the one
    for the other. In `auto()`, a function would have been metadata.
    """
    if part.value is None and part.declared and part.declared.role == "auto":
        return True
    if not (part.in_metadata or (part.is_leaf and is_plain(part.value))):
        return False
    return not (_holds_numbers(part.value) or _holds_arrays(part.value))


def _uses(all_parts: Sequence[Part]) -> tuple[list[_Use], set[int], list[bool]]:
    """Decide what loading does with each part.

    Returns:
        The use of each part, the indices of those that go into the record, and for
        each part whether it lies in a field.
    """
    uses, recorded, in_field = [_Use.LOADED], set(), [False]
    for index, part in enumerate(all_parts[1:], start=1):
        parent, use = all_parts[part.parent], uses[part.parent]
        field = getattr(type(parent.value), "__dataclass_fields__", {}).get(part.name)
        in_field.append(field is not None or in_field[part.parent])
        if use is _Use.LOADED and in_field[index]:
            has_entry = _is_static(part, parent, field) or _has_no_array_form(part)
        else:  # inside a compared value, only the fields of a module have their own
            has_entry = use is _Use.COMPARED and field is not None
        if has_entry:
            # A `StateIndex` holds its own path, which depends on what holds the model.
            is_skipped = part.is_hidden or type(parent.value) is eqx.nn.StateIndex
            if is_skipped or (field is not None and not field.compare):
                use = _Use.IGNORED
            else:
                use = _Use.COMPARED
                recorded.add(index)
        uses.append(use)
    return uses, recorded, in_field


def _walk(tree: PyTree) -> list[Part]:
    """The parts of a tree. A large collection is opened only if it has to be saved."""
    all_parts = parts(tree, opens=holds_nodes)
    to_open = {
        part.path
        for part, use in zip(all_parts, _uses(all_parts)[0], strict=True)
        if use is _Use.LOADED and not part.is_node and is_tree_node(type(part.value))
    }
    if not to_open:
        return all_parts
    return parts(tree, opens=lambda path, x: path in to_open or holds_nodes(path, x))


def _is_weight(part: Part) -> bool:
    return part.is_leaf and (is_shaped(part.value) or isinstance(part.value, jax.Ref))


def _has_key(part: Part, use: _Use) -> bool:
    if type(part.value) not in NUMBERS:
        return _is_weight(part)
    # Of the static numbers, those in our own markers have keys beside the record.
    is_marked = part.declared is not None and part.declared.role != "plain"
    return use is _Use.LOADED or is_marked


def _needs_its_length(part: Part, use: _Use) -> bool:
    """Whether to record the length of a list or tuple, so that loading compares it.

    A number that the state lacks keeps the template's value. Without the length, `(5,)`
    would load into `(1, 2)` as `(5, 2)`.
    """
    is_sequence = type(part.value) in (list, tuple)
    return is_sequence and use is _Use.LOADED and not part.is_hidden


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


def _covered(all_parts: Sequence[Part], selection: Selection, subject: str) -> set[int]:
    """The indices of all the parts that a selection covers, fixed ones included."""
    covered: set[int] = set()
    for _, match, value in spread(all_parts, selection, subject):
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


def _with_weights(all_parts: Sequence[Part]) -> set[int]:
    weights = (index for index, part in enumerate(all_parts) if _is_weight(part))
    return _with_ancestors(all_parts, weights)


def _settings_beside(all_parts: Sequence[Part], chosen: set[int]) -> set[int]:
    """All that has no arrays in it, and lies in a module that holds a chosen part."""
    holders = _with_ancestors(all_parts, chosen)
    with_weights, beside = _with_weights(all_parts), set()
    for index, part in enumerate(all_parts):
        is_module = isinstance(all_parts[part.parent].value, eqx.Module)
        if index not in with_weights and is_module and part.parent in holders:
            beside.update(subtree(all_parts, index))
    return beside


def _part_for_key(root: Part, key: str) -> Part:
    """Stands for a key that only the state has, so that patterns can name it."""
    name = DottedKey(key)
    name.segments = tuple((piece, False) for piece in key.split("."))
    return root._replace(
        path=key, name=name, value=..., parent=0, depth=1, in_metadata=True
    )


def _choose(
    all_parts: list[Part],
    other_keys: Sequence[str],
    select: Selection,
    exclude: Selection,
    caller: str,
) -> tuple[list[int], list[str]]:
    """The indices of the chosen parts, and those of the other keys that are chosen."""
    others = dict(enumerate(other_keys, start=len(all_parts)))
    nameable = all_parts + [_part_for_key(all_parts[0], key) for key in other_keys]
    chosen = set(range(len(nameable)))
    if select is not None:
        chosen = _covered(nameable, select, f"{caller}(select=)")
        chosen |= _settings_beside(all_parts, chosen)
        # Only a pattern can judge a bare key. For any other rule, all of them count.
        rules = select if isinstance(select, list | tuple | set) else [select]
        can_judge = all(isinstance(rule, str) for rule in rules)
        chosen |= {i for i in others if others[i].endswith(RECORD_KEY) or not can_judge}
    if exclude is not None:
        chosen -= _covered(nameable, exclude, f"{caller}(exclude=)")
    return sorted(chosen - others.keys()), [others[i] for i in others if i in chosen]


class Contents:
    """What is to be saved or loaded, of a tree and of the `state_keys` that it lacks.

    Attributes:
        all_parts: The parts of the tree.
        keys: For each chosen key, the index of its part.
        static: The chosen values that are compared, by path.
        has_values: Whether the whole tree has anything to load.
        unexpected: The keys of the state that are in the choice, but not in the tree.
        records: The keys of the state's records of static values, unless excluded.
    """

    def __init__(
        self,
        tree: PyTree,
        select: Selection,
        exclude: Selection,
        caller: str,
        state_keys: Iterable[str],
    ) -> None:
        self.all_parts = all_parts = _walk(tree)
        uses, recorded, in_field = _uses(all_parts)
        with_key = {i for i, part in enumerate(all_parts) if _has_key(part, uses[i])}
        self.has_values = any(uses[index] is _Use.LOADED for index in with_key)
        known = {all_parts[index].path for index in with_key}
        others = [key for key in state_keys if key not in known]
        chosen, others = _choose(all_parts, others, select, exclude, caller)
        self.records = [key for key in others if key.endswith(RECORD_KEY)]
        self.unexpected = [key for key in others if not key.endswith(RECORD_KEY)]
        self.static: dict[str, Any] = {}
        self.keys: dict[str, int] = {}
        with_weights = _with_weights(all_parts)
        for index in chosen:
            part = all_parts[index]
            is_setting = in_field[index] and index not in with_weights
            if index in recorded:
                self.static[part.path] = part.value
            elif is_setting and _needs_its_length(part, uses[index]):
                self.static[f"{part.path}.length"] = len(part.value)
            if index in with_key and uses[index] is not _Use.IGNORED:
                if self.keys.setdefault(part.path, index) != index:
                    raise same_path(part.path)
            elif uses[index] is _Use.LOADED and not part.is_node:
                _refuse_buried_arrays(part, caller)
