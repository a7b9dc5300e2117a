"""`replace`: a copy of a tree with some parts changed, converted and checked."""

import collections
import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import equinox as eqx
from jax.tree_util import is_tree_node
from jaxtyping import PyTree

from jarp_eqx._classes._checks import check_changed_module
from jarp_eqx._classes._conversion import converters_of, users_converter
from jarp_eqx._classes._storage import copy_with, refuse_arrays
from jarp_eqx._internals import is_generated
from jarp_eqx._paths._parts import RAW, Part, parts, subtree, with_changes
from jarp_eqx._paths._rules import (
    ByRule,
    Rule,
    matches_nothing,
    opener,
    read_values,
    resolve,
)
from jarp_eqx._text import short

_T = TypeVar("_T")


@functools.lru_cache(maxsize=1024)
def _fields(cls: type) -> Mapping[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(cls)}


def _converted(module: Any, name: Any, value: object) -> object:
    """Run the user's converter on a new value for a whole field."""
    fields = _fields(type(module))
    if name not in fields:
        raise TypeError(
            f"{type(module).__name__} has no field {name!r}; its fields are "
            f"{', '.join(fields)}."
        )
    convert = users_converter(fields[name])
    return value if convert is None else convert(value)


def _refuse_stale_fields(module: Any, changed: Collection[str]) -> None:
    """Raise if the constructor may have computed a field from those that change."""
    cls, fields = type(module), _fields(type(module))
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


def _new_value(all_parts: Sequence[Part], index: int, rule: Rule) -> object:
    part, value = all_parts[index], rule.value
    parent = all_parts[part.parent]
    if part.parent < 0:
        return value
    if isinstance(parent.value, eqx.Module):
        return _converted(parent.value, part.name, value)
    if part.in_metadata and not parent.in_metadata:  # as in `register_dataclass`
        refuse_arrays(value, part.path)
    return value


def _refuse_other_units(part: Part, named: str) -> None:
    if part.path == f"{named}.{RAW}":
        raise ValueError(
            f"replace: {named} is held as {part.path!r}, which is an unconstrained "
            "value. Replace the natural value in the model and call jarp.parameters "
            f"again, or name {part.path!r} itself."
        )


def _winners(
    all_parts: Sequence[Part], rules: Sequence[Rule], placed_by: Mapping[str, int]
) -> tuple[dict[int, int], set[int]]:
    """Decide what to replace next.

    Args:
        all_parts: The parts of the tree.
        rules: The rules, which go by their numbers.
        placed_by: The rule that put each new value in place, by path. Only later rules
            apply inside that value.

    Returns:
        The last rule for each of the outermost parts, and all rules that have matched.
    """
    naming = collections.defaultdict(list)
    for number, (rule, matches) in enumerate(resolve(rules, all_parts, None).items()):
        for match in matches:
            if rule.is_exact:
                _refuse_other_units(all_parts[match.position], match.path)
            naming[match.position].append(number)
    winners, matched, replaced = {}, set(), range(0)
    applied, winner = {-1: -1}, -1
    for index, part in enumerate(all_parts):
        applied[index] = max(applied[part.parent], placed_by.get(part.path, -1))
        numbers = [n for n in naming.get(index, ()) if n > applied[index]]
        if numbers and index not in replaced:
            winners[index] = winner = numbers[-1]
            replaced = subtree(all_parts, index)
        # A later rule has to match in the new value, where it would have an effect.
        matched.update(number for number in numbers if number <= winner)
    return winners, matched


def _apply(tree: PyTree, rules: Sequence[Rule]) -> PyTree:
    opens, placed_by, unmatched = opener(rules), {}, set(range(len(rules)))
    is_done = False
    while not is_done:
        all_parts = parts(tree, opens=opens)
        winners, matched = _winners(all_parts, rules, placed_by)
        unmatched -= matched
        values = {i: _new_value(all_parts, i, rules[n]) for i, n in winners.items()}
        # A later rule may name something inside a new value, which takes another round.
        is_done = not any(
            is_tree_node(type(values[index])) and number < len(rules) - 1
            for index, number in winners.items()
        )
        if is_done and unmatched:
            raise matches_nothing(rules[min(unmatched)], all_parts, "replace")
        tree = with_changes(all_parts, values, _change_fields)
        placed_by |= {all_parts[index].path: n for index, n in winners.items()}
    return tree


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
