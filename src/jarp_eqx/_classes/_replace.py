"""`replace`: a copy of a tree with some parts changed, converted and checked."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
from jax.tree_util import is_tree_node
from jaxtyping import PyTree

from jarp_eqx._classes._checks import check_changed_module
from jarp_eqx._classes._conversion import converters_of, users_converter
from jarp_eqx._classes._storage import copy_with, refuse_arrays
from jarp_eqx._core._paths import Part, parts, subtree, with_changes
from jarp_eqx._core._rules import (
    ByRule,
    Rule,
    matches_nothing,
    opener,
    read_values,
    resolve,
)
from jarp_eqx._internals import is_generated
from jarp_eqx._text import short

_T = TypeVar("_T")


def _fields(module: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(module)}


def _converted(module: Any, name: Any, value: object) -> object:
    """Run the user's converter on a new value for a whole field."""
    fields = _fields(module)
    if name not in fields:
        raise TypeError(
            f"{type(module).__name__} has no field {name!r}; its fields are "
            f"{', '.join(fields)}."
        )
    convert = users_converter(fields[name])
    return value if convert is None else convert(value)


def _refuse_stale_fields(module: Any, changed: Collection[str]) -> None:
    """Raise if the constructor may have computed a field from those that change."""
    cls, fields = type(module), _fields(module)
    stale = [n for n, field in fields.items() if not field.init and n not in changed]
    if not stale or not any(fields[name].init for name in changed):
        return
    if hasattr(cls, "__post_init__") or not is_generated(cls.__init__):
        raise ValueError(
            f"{cls.__name__}.{stale[0]} is init=False, and would keep its old value "
            "while other fields change. If it is computed from them, make it a "
            f"@jarp.derived property. Otherwise pass {stale[0]} to jarp.replace too."
        )


def _change_fields(module: Any, changes: Mapping[str, object]) -> Any:
    """Store and check values that the user's converters have seen already."""
    _refuse_stale_fields(module, changes)
    converters, stored = converters_of(type(module)), dict(changes)
    for name, value in changes.items():
        if (convert := converters.get(name)) is None:
            continue
        if convert.role == "array" and isinstance(value, str):
            raise TypeError(
                f"{convert.subject} is array(), and cannot hold a string. To label the "
                "arrays, use jarp.tree.label."
            )
        stored[name] = convert.give_role(value)
    new = copy_with(module, stored)
    check_changed_module(new, module, list(changes))
    return new


def _new_value(all_parts: Sequence[Part], part: Part, value: object) -> object:
    parent = all_parts[part.parent]
    if part.parent < 0:
        return value
    if isinstance(parent.value, eqx.Module):
        return _converted(parent.value, part.name, value)
    if part.in_metadata and not parent.in_metadata:  # as in `register_dataclass`
        refuse_arrays(value, part.path)
    return value


class _Draft:
    """The parts of a tree while rules are applied to it, before anything is rebuilt.

    A later rule may name something inside the value of an earlier one. So the new
    values are spliced into the list of parts, and the rules are resolved again.

    Attributes:
        all_parts: The parts, with those of the new values in place of the old ones.
        placed_by: For each part, the number of the rule that put it there, or -1.
        matched: The numbers of the rules that have named a part.
    """

    def __init__(self, tree: PyTree, rules: Sequence[Rule]) -> None:
        self.rules, self.opens = rules, opener(rules)
        self.all_parts = parts(tree, opens=self.opens)
        self.placed_by = [-1] * len(self.all_parts)
        self.matched: set[int] = set()

    def winners(self) -> dict[int, int]:
        """The outermost parts that are yet to be replaced, each with its last rule."""
        naming = collections.defaultdict(list)
        by_rule = resolve(self.rules, self.all_parts, None)
        for number, matches in enumerate(by_rule.values()):
            for match in matches:
                if number > self.placed_by[match.position]:
                    naming[match.position].append(number)
        winners, winner, replaced = {}, -1, range(0)
        for index in sorted(naming):
            if index not in replaced:
                winners[index] = winner = naming[index][-1]
                replaced = subtree(self.all_parts, index)
            # A later rule has to match in the new value, where it would have an effect.
            self.matched.update(n for n in naming[index] if n <= winner)
        return winners

    def splice(self, winners: Mapping[int, int]) -> None:
        old_parts, old_placed_by = self.all_parts, self.placed_by
        self.all_parts, self.placed_by = [], []
        moved_to, replaced = {-1: -1}, range(0)
        for index, part in enumerate(old_parts):
            if index in replaced:
                continue
            moved_to[index] = start = len(self.all_parts)
            inserted = [part._replace(parent=moved_to[part.parent])]
            if index in winners:
                replaced = subtree(old_parts, index)
                value = _new_value(old_parts, part, self.rules[winners[index]].value)
                top, *inside = parts(value, part.path, opens=self.opens)
                inserted[0] = inserted[0]._replace(value=value, is_node=top.is_node)
                inserted += [
                    x._replace(parent=start + x.parent, depth=part.depth + x.depth)
                    for x in inside
                ]
            self.all_parts += inserted
            self.placed_by += [winners.get(index, old_placed_by[index])] * len(inserted)

    def finish(self) -> PyTree:
        new = {}
        for index, part in enumerate(self.all_parts):
            number = self.placed_by[index]
            is_start = number > (self.placed_by[part.parent] if index else -1)
            # A new value that has changes of its own is rebuilt from those.
            if is_start and all(
                self.placed_by[i] == number for i in subtree(self.all_parts, index)
            ):
                new[index] = part.value
        return with_changes(self.all_parts, new, _change_fields)


def _apply(tree: PyTree, rules: Sequence[Rule]) -> PyTree:
    draft = _Draft(tree, rules)
    while winners := draft.winners():
        draft.splice(winners)
    for number, rule in enumerate(rules):
        if number not in draft.matched:
            raise matches_nothing(rule, draft.all_parts, "replace")
    return draft.finish()


def replace(obj: _T, changes: ByRule | None = None, /, **fields: object) -> _T:
    """Return a copy of a tree with some parts changed, at any depth.

    Each module on the way checks all its changes at once, and may be a batch made by
    `vmap`. Its `__init__` and `__post_init__` do not run. A field's `converter` sees a
    new value for the whole field, but not one for a part inside it.

    Args:
        obj: Any PyTree.
        changes: New values by [pattern, class or predicate](choosing.md), for static
            fields too. Where rules overlap, the later one wins.
        **fields: New values for the fields of `obj` itself, if it is a module.

    Raises:
        ValueError: If a rule matches nothing, or an `init=False` field would go stale.

    Examples:
        >>> layer = eqx.nn.Dropout(0.5)
        >>> jarp.replace(layer, p=0.1)
        Dropout(p=0.1, inference=False)
        >>> jarp.replace({"layers": [layer]}, {"**.inference": True})
        {'layers': [Dropout(p=0.5, inference=True)]}
        >>> jarp.replace([layer], {eqx.nn.Dropout: eqx.nn.Identity()})
        [Identity()]
    """
    is_module = isinstance(obj, eqx.Module)
    if is_module and changes is None:
        values = {name: _converted(obj, name, x) for name, x in fields.items()}
        return _change_fields(obj, values)
    if not is_module and (fields or not is_tree_node(type(obj))):
        raise TypeError(
            f"replace takes an Equinox module, or any PyTree with a dict of rules; "
            f"got {short(obj)}. For a plain dataclass, use dataclasses.replace."
        )
    rules = read_values(changes, "replace", '{"blocks.*.heads": 4}', nests=False)
    rules += [Rule((name,), value) for name, value in fields.items()]
    return _apply(obj, rules)
