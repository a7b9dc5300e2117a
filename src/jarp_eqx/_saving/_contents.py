"""Which parts of a tree a state dict holds, with `select=` and `exclude=` applied."""

import copyreg
import dataclasses
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.tree_util import is_tree_node
from jaxtyping import PyTree

from jarp_eqx._internals import state_entry_path
from jarp_eqx._partition._arrays import (
    NUMBERS,
    is_lookalike,
    is_shaped,
    lookalike_error,
    refuse_unit_or_mask,
)
from jarp_eqx._partition._metadata import is_flat
from jarp_eqx._partition._optree import flatten_node
from jarp_eqx._paths._parts import (
    Part,
    child_path,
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
from jarp_eqx._saving._static_record import LENGTH, RECORD_KEY, is_plain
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

    A function among the data does not count, since `eqx.filter` swaps it for `None`.
    """
    if part.value is None:
        return True
    is_plain_leaf = part.is_leaf and not part.is_array and is_plain(part.value)
    return (part.in_metadata or is_plain_leaf) and not _holds_numbers(part.value)


def _uses(all_parts: Sequence[Part]) -> tuple[list[_Use], set[int], set[int]]:
    """Decide what loading does with each part.

    Returns:
        The use of each part, the indices of those that go into the record, and the
        indices of the static fields and of all that they hold.
    """
    uses, recorded, static = [], set(), set()
    for index, part in enumerate(all_parts):
        parent = all_parts[max(part.parent, 0)]
        use = uses[part.parent] if index else _Use.LOADED
        field = getattr(type(parent.value), "__dataclass_fields__", {}).get(part.name)
        if part.parent in static or _is_static(part, parent, field):
            static.add(index)
        if use is _Use.LOADED:
            has_entry = index in static or _has_no_array_form(part)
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
    return uses, recorded, static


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


def _outline(part: Part, is_whole: bool) -> dict[str, object]:
    """What the record keeps of a collection without arrays: its length, or its keys.

    The state has no key for a string or a `None`, so nothing else would tell `["a"]`
    from `["a", "b"]`. The keys count only if the dict `is_whole`, with none of them
    left out by `select=` or `exclude=`.
    """
    if type(part.value) in (list, tuple):
        return {child_path(part.path, LENGTH): len(part.value)}
    if is_whole and isinstance(part.value, dict):
        return {part.path: set(part.value)}
    return {}


def _is_code(value: object) -> bool:
    """Whether this is a function, a class or a dtype, which the program provides.

    An object with a `__call__` is none of them: it may well keep a count.
    """
    is_named = any(hasattr(value, name) for name in ("__name__", "__wrapped__"))
    is_function = callable(value) and is_named
    return is_function or isinstance(value, functools.partial | np.dtype)


def _is_empty(value: object) -> bool:
    """Whether its class says all about an object, as of `eqx.nn.Shared`'s stand-ins.

    Only pickle's protocol also tells of the state that a class keeps in C.
    """
    try:
        make, arguments, *state = value.__reduce_ex__(2)
    except Exception:  # a class may refuse to be pickled in any way
        return False
    is_bare = make is copyreg.__newobj__ and len(arguments) == 1  # pyright: ignore[reportAttributeAccessIssue]
    return is_bare and all(item is None for item in state)


def _is_setting(value: Any) -> bool:
    """Whether a value holds nothing but code, and what the record can compare."""
    if isinstance(value, dict):
        items = [*value, *value.values()]
    elif isinstance(value, tuple | list | set | frozenset):
        items = value
    elif dataclasses.is_dataclass(type(value)):
        items = [getattr(value, x.name, None) for x in dataclasses.fields(value)]
    else:
        return is_plain(value) or _is_code(value) or _is_empty(value)
    return is_flat(value) or all(map(_is_setting, items))


def _is_mutable(value: object) -> bool:
    options = getattr(type(value), "__dataclass_params__", None)
    return not options.frozen if options else isinstance(value, dict | list | set)


def _refuse_unsaved(part: Part) -> None:
    """Raise for a value without a key, unless the template can stand in for it.

    A mutable leaf, such as a `Counter`, is there to change. Comparing it would fail
    only on loading, when it is too late to save it in another way.
    """
    value, subject = part.value, f"state_dict: {shown(part.path)}"
    if is_lookalike(type(value)):
        refuse_unit_or_mask(value, subject)
        raise lookalike_error(value, subject)
    if not _is_setting(value) or (part.is_leaf and _is_mutable(value)):
        raise TypeError(
            f"{subject} would not be saved, since this {type(value).__name__} is no "
            "PyTree of arrays, numbers and strings. Keep its state in a dict or a list "
            "of those, derive its class from jarp.Module, or decorate that with "
            "jax.tree_util.register_dataclass. If it never changes, mark its field "
            "static(). To leave it out, name it in exclude=."
        )


def _refuse_nameless_entries(state: eqx.nn.State, path: str) -> None:
    indices = range(len(flatten_node(state)[0]))
    if any(state_entry_path(state, index) is None for index in indices):
        raise ValueError(
            f"state_dict: the entries of the State at {shown(path)} have no paths, so "
            "they would swap if the model's fields were reordered. Build both with "
            "model, state = eqx.nn.make_with_state(Model)(...)."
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
        containers: The chosen nodes without arrays, by path. A record may show that
            something else stood in their places.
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
        uses, recorded, in_static = _uses(all_parts)
        with_key = {i for i, part in enumerate(all_parts) if _has_key(part, uses[i])}
        self.has_values = any(uses[index] is _Use.LOADED for index in with_key)
        known = {all_parts[index].path for index in with_key}
        others = [key for key in state_keys if key not in known]
        left_out = {part.path for part in all_parts}.union(others)
        chosen, others = _choose(all_parts, others, select, exclude, caller)
        left_out.difference_update((all_parts[i].path for i in chosen), others)
        with_gaps = {path.rpartition(".")[0] for path in left_out}
        self.records = [key for key in others if key.endswith(RECORD_KEY)]
        self.unexpected = [key for key in others if not key.endswith(RECORD_KEY)]
        self.static: dict[str, Any] = {}
        self.containers: dict[str, Any] = {}
        self.keys: dict[str, int] = {}
        self._chosen, self._accounted = chosen, with_key | in_static
        with_weights = _with_weights(all_parts)
        for index in chosen:
            part = all_parts[index]
            is_setting = index not in with_weights and not part.is_hidden
            if index in recorded:
                self.static[part.path] = part.value
            elif part.is_node and uses[index] is _Use.LOADED and is_setting:
                if not isinstance(part.value, dict):  # whose keys take that place
                    self.containers[part.path] = part.value
                self.static |= _outline(part, part.path not in with_gaps)
            is_stored = index in with_key and uses[index] is not _Use.IGNORED
            if is_stored and self.keys.setdefault(part.path, index) != index:
                raise same_path(part.path)

    def is_number_in_module(self, key: str) -> bool:
        part = self.all_parts[self.keys[key]]
        if type(part.value) not in NUMBERS:
            return False
        while part.parent >= 0 and not isinstance(part.value, eqx.Module):
            part = self.all_parts[part.parent]
        return isinstance(part.value, eqx.Module)

    def refuse_losses(self) -> None:
        """Raise for a chosen value that would be neither saved nor compared.

        This is for saving only, so that a file loads whatever the template holds.
        """
        for index in self._chosen:
            part = self.all_parts[index]
            if not (part.is_node or index in self._accounted):
                _refuse_unsaved(part)
        for index in sorted(_with_ancestors(self.all_parts, self.keys.values())):
            if isinstance((part := self.all_parts[index]).value, eqx.nn.State):
                _refuse_nameless_entries(part.value, part.path)
