"""`select=` and `exclude=`: which leaves, and which of their entries, are chosen.

They take the rules of `_rules.py`, and three things more: entries such as `"x[1,0]"` or
`"blocks.**[:2]"`, a bool mask of entries, and a tree of bools.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import equinox as eqx
import jax
import jax.core
import numpy as np
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import (
    NUMBERS,
    flatten,
    is_numeric,
    is_shaped,
    kind_rank,
)
from jarp_eqx._paths._parts import (
    Part,
    StaticValue,
    child_path,
    children,
    shown,
    subtree,
)
from jarp_eqx._paths._rules import (
    Match,
    Rule,
    RuleLike,
    are_rules,
    read_rules,
    resolve,
    stands_for_array,
)
from jarp_eqx._text import described, short

# A rule, a list of rules, `{rule: bool or mask}`, or a tree of bools.
Selection: TypeAlias = RuleLike | Iterable[RuleLike] | PyTree
# All of a leaf, none of it, or the entries under a mask. A mask is kept as small as
# broadcasting allows, so that choosing rows costs nothing for each of their entries.
Choice = bool | np.ndarray


def is_numeric_leaf(leaf: PyTree) -> bool:
    return is_numeric(leaf.dtype) if eqx.is_array(leaf) else isinstance(leaf, NUMBERS)


def is_inexact_array(leaf: PyTree) -> bool:
    return is_shaped(leaf) and kind_rank(leaf.dtype) in (2, 3)


def is_inexact_leaf(leaf: PyTree) -> bool:
    return is_inexact_array(leaf) or isinstance(leaf, float | complex)


def select_leaves(
    all_parts: Sequence[Part],
    select: Selection,
    exclude: Selection,
    caller: str,
    can_take: Callable[[PyTree], bool],
) -> tuple[dict[int, Choice], dict[int, Choice]]:
    """The chosen leaves in JAX's order, and the excluded ones, by their indices.

    Args:
        all_parts: The parts of the tree.
        select: What to choose. A fixed field or a Python number needs its name.
        exclude: What to leave out nevertheless.
        caller: The name of the public function, for errors.
        can_take: Which leaves the caller has a use for.
    """
    subjects = f"{caller}(select=)", f"{caller}(exclude=)"
    chosen = choose(all_parts, select, subjects[0], can_take, for_training=True)
    excluded = choose(all_parts, exclude, subjects[1], can_take)
    for index, unwanted in excluded.items():
        if index in chosen:
            chosen[index] = _simplified(chosen[index] & ~np.asarray(unwanted))
    return _finished(all_parts, chosen), _finished(all_parts, excluded)


def _finished(
    all_parts: Sequence[Part], choices: Mapping[int, Choice]
) -> dict[int, Choice]:
    """The choices that choose something, in order, each mask in its leaf's shape."""
    return {
        index: choice is True or np.broadcast_to(choice, all_parts[index].value.shape)
        for index, choice in sorted(choices.items())
        if choice is not False
    }


def choose(
    all_parts: Sequence[Part],
    selection: Selection,
    subject: str,
    can_take: Callable[[PyTree], bool],
    *,
    for_training: bool = False,
) -> dict[int, Choice]:
    """What one selection says about each leaf that it covers, by the leaf's index.

    With `for_training`, a fixed field or a Python number is chosen only by its name,
    and a rule that reaches nothing is an error.
    """
    choices: dict[int, Choice] = {}
    has_reached: dict[Rule, bool] = {}

    # A dict key may look like an entry, and then a rule means that key.
    keys = {part.path.rpartition(".")[2] for part in all_parts if "[" in part.path}

    def read(value: Any) -> list[Rule] | None:
        return _read_selection(value, keys, subject)

    for rule, match, value in spread(all_parts, selection, subject, read):
        entry, wanted = None, value
        if isinstance(value, _Entry):
            entry, wanted = value, value.wanted
        mask, named = _as_mask(wanted, subject, match.path), all_parts[match.position]
        if entry is not None and named.is_node and not entry.is_of_every_array:
            raise ValueError(
                f"{subject} names {named.path}{entry}, but {shown(named.path)} is a "
                f"{type(named.value).__name__} and no array. Its items go by dotted "
                "paths, as in layers.0. For these entries of every array below it, "
                f"write {child_path(named.path, '**')}{entry}."
            )
        spares_fixed = for_training and bool(mask.any())
        if spares_fixed and rule is not None:
            has_reached.setdefault(rule, rule.is_everything)
            _refuse_float_in_metadata(rule, named, subject)
        for index in leaves_below(all_parts, match, spares_fixed):
            leaf = all_parts[index]
            is_named = index == match.position and (rule is None or rule.is_exact)
            if entry is not None and entry.is_of_every_array:
                is_taken = leaf.is_array and can_take(leaf.value)
            elif is_shaped(leaf.value) or not spares_fixed:
                is_taken = can_take(leaf.value)
            else:
                is_taken = is_named and _is_named_number(rule, leaf, can_take)
            if is_taken and entry is not None:
                before = choices.get(index, False)
                choices[index] = _with_entry(before, entry, mask, leaf, subject)
            elif is_taken:
                choices[index] = _broadcast(mask, np.shape(leaf.value), leaf, subject)
            if rule in has_reached and (is_taken or not leaf.is_leaf):
                has_reached[rule] = True
    for rule, is_reached in has_reached.items():
        if not is_reached:
            raise ValueError(
                f"{subject}: {rule} reaches no array that can be chosen. A fixed field "
                "needs its exact name, a Python number is metadata until it is made an "
                "array, and integers are not trained."
            )
    return choices


def _is_named_number(
    rule: Rule | None, leaf: Part, can_take: Callable[[PyTree], bool]
) -> bool:
    """Whether to take a leaf that is no array. A pattern takes no Python int."""
    by_pattern = rule is None or isinstance(rule.steps[-1], str)
    return can_take(leaf.value) and (not by_pattern or is_inexact_leaf(leaf.value))


def leaves_below(
    all_parts: Sequence[Part], match: Match, spares_fixed: bool
) -> Iterator[int]:
    """The leaves at or below a match, and optax's stand-ins for arrays."""
    if spares_fixed and not match.may_train:
        return
    spared = range(0)
    for index in subtree(all_parts, match.position):
        part = all_parts[index]
        if index in spared:
            continue
        if spares_fixed and part.is_fixed_field and index != match.position:
            spared = subtree(all_parts, index)
        elif part.is_leaf or stands_for_array(part):
            yield index


def _refuse_float_in_metadata(rule: Rule, part: Part, subject: str) -> None:
    is_spelled_out = rule.is_exact and isinstance(rule.steps[-1], str)
    if is_spelled_out and part.in_metadata and isinstance(part.value, float):
        raise ValueError(
            f"{subject} names {part.path}, but a static() or auto() field holds that "
            "number as metadata. Make it an array."
        )


def spread(
    all_parts: Sequence[Part],
    given: Any,
    subject: str,
    read: Callable[[Any], list[Rule] | None] | None = None,
    match: Match | None = None,
    rule: Rule | None = None,
) -> Iterator[tuple[Rule | None, Match, Any]]:
    """Follow rules and prefix trees, in any nesting, down to their plain values.

    Args:
        all_parts: The parts of the tree.
        given: Rules, a prefix tree, or a plain value.
        subject: The function and option that it was given to, for errors.
        read: Gives the rules in a value, or `None` if the value is no rules. By
            default, every form of rules is read.
        match: The part that `given` is for; by default the root.
        rule: The rule that led to that part, if one did.

    Yields:
        Each plain value, after the rule and the match that it is for. Later ones win.
    """
    match = match or Match(0, "")
    part = all_parts[match.position]
    rules = read(given) if read else _rules_in(given, subject)
    if rules is not None:
        by_rule = resolve(
            rules, all_parts, subject, root=match.position, sees_numbers=True
        )
        for rule, matches in by_rule.items():
            for inner in matches:
                inner = inner._replace(may_train=inner.may_train and match.may_train)
                yield from spread(all_parts, rule.value, subject, read, inner, rule)
        return
    is_array = isinstance(given, list) and not part.is_node
    inside = None if given is None or is_array else children(given)
    if inside is None:
        yield rule, match, given
        return
    flatten(given)  # refuses a cycle
    values = {name: x for name, x in inside.items() if not isinstance(x, StaticValue)}
    indices = {
        all_parts[index].name: index
        for index in subtree(all_parts, match.position)
        if all_parts[index].parent == match.position
        and not all_parts[index].in_metadata
    }
    if type(given) is not type(part.value) or values.keys() != indices.keys():
        raise ValueError(
            f"{subject} is not a prefix of the tree: at {shown(part.path)} it has "
            f"{_outline(given, values)}, where the tree has "
            f"{_outline(part.value, indices)}."
        )
    for name, index in indices.items():
        inner = Match(index, all_parts[index].path, match.may_train)
        yield from spread(all_parts, values[name], subject, read, inner)


def _rules_in(given: object, subject: str) -> list[Rule] | None:
    is_rules = isinstance(given, Mapping | Iterator) or are_rules(given)
    return read_rules(given, subject) if is_rules else None


def _outline(node: object, names: Iterable[object]) -> str:
    return f"a {type(node).__name__} with the children {short(list(names))}"


@dataclasses.dataclass
class _Entry:
    """The value of a rule such as `"k[1, :2]"`, once that has become the rule `"k"`.

    Attributes:
        text: What stands between the brackets.
        wanted: The value that the user gave the rule.
        is_of_every_array: Whether the brackets follow `**`.
    """

    text: str
    wanted: object
    is_of_every_array: bool

    @property
    def indices(self) -> tuple[int | slice, ...]:
        return tuple(map(_read_index, self.text.split(",")))

    def __str__(self) -> str:
        return f"[{self.text}]"


_INDEX = r"(?:-?\d+|(?:-?\d+)?:(?:-?\d+)?(?::(?:-?[1-9]\d*)?)?)"
_ENTRY_NAME = re.compile(rf"(.*)\[({_INDEX}(?:, ?{_INDEX})*)\]")


def _read_index(text: str) -> int | slice:
    if ":" not in text:
        return int(text)
    return slice(*(int(end) if end.strip() else None for end in text.split(":")))


def _read_selection(
    given: Any, keys: Container[str], subject: str
) -> list[Rule] | None:
    if (written := _rules_in(given, subject)) is None:
        return None
    rules = []
    for rule in written:
        *outer, last = rule.steps
        name = _ENTRY_NAME.fullmatch(last) if isinstance(last, str) else None
        if are_rules(rule.value):  # as in {"layers": eqx.is_array}
            inner = _read_selection(rule.value, keys, subject) or []
            rules += [Rule((*rule.steps, *x.steps), x.value) for x in inner]
        elif name and name[0].rpartition(".")[2] not in keys:
            entry = _Entry(name[2], rule.value, name[1].rpartition(".")[2] == "**")
            rules.append(Rule((*outer, name[1]), entry))
        else:
            rules.append(rule)
    return rules


def _simplified(mask: Any) -> Choice:
    is_mixed = mask.ndim and mask.any() and not mask.all()
    return mask if is_mixed else bool(mask.all())


def _as_mask(wanted: object, subject: str, path: str) -> np.ndarray:
    if isinstance(wanted, jax.core.Tracer):
        raise TypeError(
            f"{subject} has a traced mask for {shown(path)}, but the number of entries "
            "depends on it. Use a NumPy array, or choose outside jit."
        )
    mask = np.asarray(False if wanted is None else wanted)
    if mask.dtype != np.bool_:
        raise TypeError(
            f"{subject} takes patterns, classes, predicates, bool arrays or a tree of "
            f"bools, but has {short(wanted)} for {shown(path)}."
        )
    return mask


def _broadcast(
    mask: np.ndarray, shape: tuple[int, ...], leaf: Part, subject: str
) -> Choice:
    if not mask.ndim:
        return bool(mask)
    try:
        np.broadcast_to(mask, shape)
    except ValueError:
        raise ValueError(
            f"{subject} has the mask {described(mask)} for {shown(leaf.path)}, which "
            f"does not broadcast to its shape {shape}."
        ) from None
    return _simplified(mask) if math.prod(shape) else True


def _with_entry(
    before: Choice, entry: _Entry, wanted: np.ndarray, leaf: Part, subject: str
) -> Choice:
    shape, indices = np.shape(leaf.value), entry.indices
    if len(indices) > len(shape) or not all(map(_reaches_an_entry, indices, shape)):
        raise ValueError(
            f"{subject} names {leaf.path}{entry}, but the shape of {shown(leaf.path)} "
            f"is {shape}. Entries count from 0."
        )
    if not wanted.ndim:  # the axes that are not indexed need not be written out
        shape = shape[: len(indices)] + (1,) * (len(shape) - len(indices))
    mask = before | np.zeros(shape, bool)
    mask[indices] = _broadcast(wanted, mask[indices].shape, leaf, subject)
    return _simplified(mask)


def _reaches_an_entry(index: int | slice, size: int) -> bool:
    if isinstance(index, slice):
        return bool(range(size)[index])
    return -size <= index < size
