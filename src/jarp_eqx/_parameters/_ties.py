"""Ties: arrays that are no parameters, since other values give them."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import is_numeric, is_shaped, kind_rank
from jarp_eqx._core._paths import (
    Part,
    Patterns,
    child_path,
    fixed_fields,
    leaf_parts,
    never,
    parts,
    shown,
)
from jarp_eqx._internals import inputs_read
from jarp_eqx._text import described, short

Source = str | Callable[[PyTree], PyTree]
ArrayType = tuple[tuple[int, ...], np.dtype]


class Tie(NamedTuple):
    """One item of `tie=`."""

    pattern: str
    source: Source
    # Each array that it fills, and where its value lies: in the model for a path, and
    # in the result for a function.
    targets: tuple[tuple[str, str], ...]

    def error(self, target: str, fault: str, fix: str) -> ValueError:
        return ValueError(
            f"parameters(tie=): {shown(target)} is tied to {short(self.source)}, "
            f"{fault}. {fix}."
        )

    def unfilled(self, target: str, read: str) -> ValueError:
        return self.error(
            target,
            f"but {read} is not filled in yet at that point",
            "Ties are filled in order: put the tie of that value first, or leave the "
            f"value out of {self.pattern!r}",
        )


def find_ties(found: Sequence[Part], given: Mapping[str, Source] | None) -> list[Tie]:
    patterns = Patterns.of(given, "parameters(tie=)", '{"*.width": "0.width"}')
    if not patterns.check(found).texts:
        return []
    for pattern, source in zip(patterns.texts, patterns.values, strict=True):
        if not (callable(source) or (isinstance(source, str) and "*" not in source)):
            raise TypeError(
                f"parameters(tie=): tie {pattern!r} to one path, or to a function of "
                f"the model; got {described(source)}. For a constant, use exclude=."
            )
    sources = [source for source in patterns.values if isinstance(source, str)]
    Patterns(sources, "parameters(tie=)").check(found)
    leaves = {x.path: x for x in leaf_parts(found) if is_shaped(x.value)}
    targets: list[list[tuple[str, str]]] = [[] for _ in patterns.texts]
    is_used, nodes = set(), {part.path for part in found}
    for path, leaf in leaves.items():
        places = {}
        for index in patterns.reaching(path, fixed_fields(found, leaf)):
            source = patterns.values[index]
            rests = _below_match(patterns, index, path, nodes)
            place = rests[-1]
            if isinstance(source, str):
                options = (child_path(source, r) if r else source for r in ["", *rests])
                place = next(
                    (x for x in options if x in leaves),
                    child_path(source, place).rstrip("."),
                )
            if callable(source) or place != path:  # a source is not tied to itself
                places[index] = place
        if places:
            targets[max(places)].append((path, places[max(places)]))
            is_used.update(places)
    for index, pattern in enumerate(patterns.texts):
        if index not in is_used:
            raise ValueError(
                f"parameters(tie=): the pattern {pattern!r} reaches no array but its "
                "own source. A Python number must become an array to be tied, and a "
                "fixed field needs its exact name."
            )
    ties = zip(patterns.texts, patterns.values, map(tuple, targets), strict=True)
    return [Tie(*tie) for tie in ties if tie[2]]


def _below_match(
    patterns: Patterns, index: int, path: str, nodes: Container[str]
) -> list[str]:
    """The rest of a path after the outermost part that a pattern names.

    If that lies within a dotted key, the rest after the whole key comes second.
    """
    segments = path.split(".")
    starts = [".".join(segments[:end]) for end in range(len(segments) + 1)]
    first = next(i for i, start in enumerate(starts) if index in patterns.naming(start))
    whole = next(i for i in range(first, len(starts)) if starts[i] in nodes)
    return [".".join(segments[end:]) for end in (first, whole)]


def origins(ties: Sequence[Tie]) -> dict[str, str]:
    """For each array that is tied by path, the one that it is a copy of in the end."""
    found: dict[str, str] = {}
    for tie in ties:
        if isinstance(tie.source, str):
            found |= {path: found.get(place, place) for path, place in tie.targets}
    return found


def fill_ties(
    ties: Sequence[Tie],
    values: dict[str, Array],
    types: Mapping[str, ArrayType],
    rebuild: Callable[[Mapping[str, Array]], PyTree],
    checks_order: bool,
) -> None:
    """Add the tied arrays to `values`, which has all the others by path."""
    for tie in ties:
        result: Mapping[str, object] = dict(values)
        if callable(tie.source):
            result = _call(tie, values, types, rebuild, checks_order)
        for path, place in tie.targets:
            place = "" if "" in result else place  # one array serves for all
            if place in result:
                values[path] = _fitted(tie, path, result[place], types[path])
            elif isinstance(tie.source, str) and place in types:
                raise tie.unfilled(path, place)
            else:
                fault = f"which has no array at {shown(place)}"
                raise tie.error(path, fault, "Tie it to an array, or to a like subtree")


def _call(
    tie: Tie,
    values: Mapping[str, Array],
    types: Mapping[str, ArrayType],
    rebuild: Callable[[Mapping[str, Array]], PyTree],
    checks_order: bool,
) -> dict[str, object]:
    def result(blanks: Sequence[Array]) -> dict[str, object]:
        model = rebuild({**values, **dict(zip(unfilled, blanks, strict=True))})
        try:
            tree = tie.source(model)  # pyright: ignore[reportCallIssue]
        except Exception as error:
            error.add_note(f"That is the tie of {tie.pattern!r}.")
            raise
        return {part.path: part.value for part in leaf_parts(parts(tree, opens=never))}

    # A node may need real arrays, so blanks stand for what is not filled in yet.
    unfilled = [path for path in types if path not in values]
    blanks = [_blank(*types[path]) for path in unfilled]
    if checks_order:
        arrays = jax.make_jaxpr(lambda xs: eqx.filter(result(xs), eqx.is_array))
        is_read = inputs_read(arrays(blanks).jaxpr)
        if any(is_read):
            raise tie.unfilled(tie.targets[0][0], unfilled[is_read.index(True)])
    return result(blanks)


def _blank(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """An array that takes no memory, unless it is a PRNG key."""
    if not is_numeric(dtype):
        return jnp.zeros(shape, dtype)
    return np.broadcast_to(np.zeros((), dtype), shape)


def _fitted(tie: Tie, path: str, value: PyTree, array_type: ArrayType) -> Array:
    shape, dtype = array_type
    if not eqx.is_array_like(value) or np.shape(value) != shape:
        fault = f"which gives {described(value)}, but its shape is {shape}"
        fix = "Tie it with a function that transposes, reshapes or broadcasts"
        raise tie.error(path, fault, fix)
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    if kind_rank(jnp.result_type(value)) > kind_rank(dtype):
        fault = f"which gives {described(value)}, but it is {dtype}"
        raise tie.error(path, fault, "Tie it with a function that casts")
    return jnp.asarray(value, dtype)
