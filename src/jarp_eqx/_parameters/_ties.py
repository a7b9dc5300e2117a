"""Ties: arrays that are no parameters, since other values give them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._internals import inputs_read
from jarp_eqx._partition._arrays import (
    as_plain_numpy,
    is_numeric,
    kind_rank,
    refuse_unit_or_mask,
)
from jarp_eqx._paths._parts import Part, child_path, leaf_parts, never, parts, shown
from jarp_eqx._paths._rules import Match, Rule, read_values, resolve
from jarp_eqx._paths._selection import leaves_below
from jarp_eqx._text import described, noting, short

# The path of the value that a tied array copies, or a function of the model.
Source = str | Callable[[PyTree], PyTree]
ArrayType = tuple[tuple[int, ...], np.dtype]


class Tie(NamedTuple):
    """One rule of `tie=`.

    Attributes:
        rule: The rule as text, for errors.
        source: What gives the values.
        targets: The path of each array that it fills, with the place of its value. That
            is a path in the model, or in the function's result.
    """

    rule: str
    source: Source
    targets: tuple[tuple[str, str], ...]

    def error(self, subject: str, target: str, fault: str, fix: str) -> ValueError:
        return ValueError(
            f"{subject}: {shown(target)} is tied to {short(self.source)}, {fault}. "
            f"{fix}."
        )


def find_ties(all_parts: Sequence[Part], given: object, caller: str) -> list[Tie]:
    """Read `tie=`. Each array belongs to the last rule that reaches it."""
    subject = f"{caller}(tie=)"
    rules = read_values(given, subject, '{"*.width": "0.width"}')
    by_rule = resolve(rules, all_parts, subject)
    _check_sources(rules, all_parts, subject)
    array_paths = {part.path for part in all_parts if part.is_array} if rules else set()
    winner_at: dict[str, tuple[Rule, str]] = {}
    for rule, matches in by_rule.items():
        places = {}
        for path, rests in _arrays_below(all_parts, matches):
            place = rests[-1]
            if isinstance(rule.value, str):
                # The source may be one array for all, or a subtree like the target.
                candidates = [_joined(rule.value, rest) for rest in ["", *rests]]
                present = (each for each in candidates if each in array_paths)
                place = next(present, candidates[-1])
                if place == path:  # a source is not tied to itself
                    continue
            places[path] = rule, place
        if not places and rule.value is not None:
            raise ValueError(
                f"{subject}: {rule} reaches no array but its own source. A Python "
                "number must become an array to be tied, and a fixed field needs its "
                "exact name."
            )
        winner_at |= places
    targets: dict[Rule, list[tuple[str, str]]] = {rule: [] for rule in rules}
    for path, (rule, place) in winner_at.items():
        targets[rule].append((path, place))
    return [
        Tie(_text(rule), rule.value, tuple(targets[rule]))
        for rule in rules
        if targets[rule] and rule.value is not None
    ]


def _text(rule: Rule) -> str:
    return ".".join(x if isinstance(x, str) else short(x) for x in rule.steps)


def _joined(path: str, rest: str) -> str:
    return child_path(path, rest) if rest else path


def _check_sources(
    rules: Sequence[Rule], all_parts: Sequence[Part], subject: str
) -> None:
    paths = set()
    for rule in rules:
        if isinstance(rule.value, str) and "*" not in rule.value:
            paths.add(rule.value)
        elif not (rule.value is None or callable(rule.value)):
            raise TypeError(
                f"{subject}: tie {_text(rule)!r} to one path, or to a function of the "
                f"model; got {described(rule.value)}. For a constant, use exclude=."
            )
    resolve([Rule((path,)) for path in sorted(paths)], all_parts, subject)


def _arrays_below(
    all_parts: Sequence[Part], matches: Sequence[Match]
) -> Iterator[tuple[str, list[str]]]:
    """The path of each array that a rule reaches, and its rest below the match.

    A match may end within a dotted key, so the rest below the whole key comes too.
    """
    seen = set()
    for match in matches:  # the outermost comes first
        starts = match.path, all_parts[match.position].path
        for index in leaves_below(all_parts, match, spares_fixed=True):
            leaf = all_parts[index]
            if leaf.is_array and index not in seen:
                seen.add(index)
                rests = [leaf.path[len(start) :].removeprefix(".") for start in starts]
                yield leaf.path, rests


def origins(ties: Sequence[Tie]) -> dict[str, str]:
    """For each tied array, the array that it is a copy of in the end.

    An array that a function gives is its own origin.
    """
    origin_of: dict[str, str] = {}
    for tie in ties:
        for path, place in tie.targets:
            is_copy = isinstance(tie.source, str)
            origin_of[path] = origin_of.get(place, place) if is_copy else path
    return origin_of


def tied_values(
    tie: Tie,
    values: Mapping[str, Array],
    types: Mapping[str, ArrayType],
    rebuild: Callable[[Mapping[str, Array]], PyTree],
    subject: str = "build",
) -> dict[str, Array]:
    """The arrays that one tie gives, by path.

    Args:
        tie: The tie.
        values: Every array of the model. Any array will do for one that is still to be
            filled in, since `require_order` has shown that no tie reads it.
        types: The type of every array of the model.
        rebuild: Makes the model from all its arrays.
        subject: What errors begin with.
    """
    result: Mapping[str, object] = values
    if callable(tie.source):
        model = rebuild(values)
        with noting(f"That is the tie of {tie.rule!r}."):
            tree = tie.source(model)
        result = {x.path: x.value for x in leaf_parts(parts(tree, opens=never))}
    filled = {}
    for path, place in tie.targets:
        place = "" if "" in result else place  # one array serves for all
        if place not in result:
            fault = f"which has no array at {shown(place)}"
            fix = "Tie it to an array, or to a like subtree"
            raise tie.error(subject, path, fault, fix)
        filled[path] = _fitted(subject, tie, path, result[place], types[path])
    return filled


def require_order(
    ties: Sequence[Tie],
    arrays: Mapping[str, Array],
    types: Mapping[str, ArrayType],
    rebuild: Callable[[Mapping[str, Array]], PyTree],
    caller: str,
) -> None:
    """Trace the ties once, and refuse them if one reads a tied array's old value."""
    subject = f"{caller}(tie=)"
    rule_of = {path: tie.rule for tie in ties for path, _ in tie.targets}

    def fill(*old: Array) -> list[Array]:
        values = dict(zip(arrays, old, strict=True))
        for tie in ties:
            values |= tied_values(tie, values, types, rebuild, subject)
        return [values[path] for path in rule_of]

    program = jax.make_jaxpr(fill)(*arrays.values())
    for path, is_read in zip(arrays, inputs_read(program.jaxpr), strict=True):
        if is_read and path in rule_of:
            raise ValueError(
                f"{subject}: {shown(path)} is not filled in yet when a tie reads it. "
                f"Ties are filled in order: put the tie of {rule_of[path]!r} before "
                f"those that read it, or end tie= with {{{path!r}: None}}."
            )


def blank(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Stands for a tied array in the model that an earlier tie's function gets."""
    if not is_numeric(dtype):
        return jnp.zeros(shape, dtype)
    return np.broadcast_to(np.zeros((), dtype), shape)  # it takes no memory


def _fitted(
    subject: str, tie: Tie, path: str, value: PyTree, array_type: ArrayType
) -> Array:
    shape, dtype = array_type
    refuse_unit_or_mask(value, f"{subject}: {shown(path)}")
    value = as_plain_numpy(value)
    if not eqx.is_array_like(value) or np.shape(value) != shape:
        given = f"the shape {np.shape(value)}"
        given = given if eqx.is_array_like(value) else f"a {type(value).__name__}"
        fault = f"which gives {given}, but its shape is {shape}"
        fix = "Tie it with a function that transposes, reshapes or broadcasts"
        raise tie.error(subject, path, fault, fix)
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    if kind_rank(jnp.result_type(value)) > kind_rank(dtype):
        fault = f"which gives {jnp.result_type(value)}, but it is {dtype}"
        raise tie.error(subject, path, fault, "Tie it with a function that casts")
    return jnp.asarray(value, dtype)
