"""One trace of a callback: what it is given, and what is made of its result."""

import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence, Set
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import flatten, is_shaped
from jarp_eqx._partition._skeleton import split, split_leaves
from jarp_eqx._paths._diff import differences, differs_in_form, first_difference, match
from jarp_eqx._text import described
from jarp_eqx._transforms._fallback import MetadataChanged
from jarp_eqx._transforms._program import Result
from jarp_eqx._transforms._signatures import positional_names
from jarp_eqx._transforms._tracing import trace_as
from jarp_eqx.lax._checks import Expect, require
from jarp_eqx.lax._operands import (
    Operands,
    Packed,
    is_traceable,
    module_numbers,
    paths_of,
)


class Role(enum.StrEnum):
    """What a callback returns."""

    BRANCH = "an output"
    ROW = "an output to stack"
    CONDITION = "a predicate"
    BODY = "the carry"
    STEP = "the carry and an output to stack"


class Callback(NamedTuple):
    fn: Callable[..., PyTree]
    role: Role


class NumbersChanged(Exception):
    """The body changes these held numbers, so they have to be traced."""

    def __init__(self, positions: frozenset[int]) -> None:
        self.positions = positions


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class Returned:
    """What a trace of a callback returned, apart from the arrays.

    Attributes:
        result: Rebuilds the tree.
        form: Equal for trees with the same structure and metadata.
        paths: The path of each traced output.
        avals: The type of each traced output.
        numbers: The Python numbers in a branch's modules, by index among those outputs.
    """

    result: Result
    form: Hashable
    paths: tuple[str, ...]
    avals: list[jax.core.AbstractValue]
    numbers: dict[int, object]


def trace_callback(
    callback: Callback, operands: Operands, args: Sequence[Any]
) -> tuple[PyTree, Returned]:
    """Trace a callback on the arguments that JAX gave its stand-in.

    Returns:
        What the stand-in returns to JAX, and what JAX does not get.
    """
    fn, role = callback
    index, packed = args[: operands.has_index], args[operands.has_index :]
    tracers = jax.tree.leaves(packed)

    def run(*leaves: Array) -> tuple[list[Array], Returned]:
        own = leaves[len(index) :]
        result = fn(*leaves[: len(index)], *operands.fill(own))
        return _split_result(result, role, operands, own)

    names = positional_names(fn, len(args))
    paths = names[: len(index)]
    for name, node in zip(names[len(index) :], packed, strict=True):
        paths += [name + path for path in node.paths]
    inlined, traced = trace_as(fn, run, paths, (*index, *tracers))
    returned: Returned = traced.out_info[1]
    arrays, _ = inlined(*index, *tracers)
    if role is Role.BRANCH:
        return Packed(arrays, returned.paths, returned.form), returned
    if role in (Role.CONDITION, Role.ROW):
        return arrays[0] if role is Role.CONDITION else arrays, returned
    num_carry = len(packed[0].leaves)
    carry = Packed(arrays[:num_carry], packed[0].paths)
    return carry if role is Role.BODY else (carry, arrays[num_carry:]), returned


def _split_result(
    result: PyTree, role: Role, operands: Operands, tracers: Sequence[Array]
) -> tuple[list[Array], Returned]:
    if role is Role.CONDITION:
        require("the result of while_loop() cond_fun", result, Expect.BOOL)
    is_traced, output = [], result
    if role in (Role.BODY, Role.STEP):
        carry, output = unpair(result) if role is Role.STEP else (result, ())
        is_traced = operands.is_traced[: operands.sizes[0]]
        _check_carry(operands.fill(tracers)[0], carry, is_traced, operands.held)
    is_traced += operands.traced_in_output(output)
    leaves, treedef = flatten(result)
    arrays, skeleton = split_leaves(leaves, treedef, is_traced)
    is_branch = role is Role.BRANCH
    in_modules = module_numbers(leaves, treedef) if is_branch else {}
    positions = enumerate(compress(range(len(leaves)), is_traced))
    return arrays, Returned(
        Result(skeleton, operands.skeleton.metadata),
        form=skeleton.key(),
        paths=paths_of(result, is_traced) if is_branch else (),
        avals=list(map(jax.typeof, arrays)),
        numbers={i: arrays[i] for i, position in positions if position in in_modules},
    )


def unpair(result: object) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"scan() f must return a pair (carry, output), got {described(result)}."
        )
    return result[0], result[1]


def _check_carry(
    old: PyTree, new: PyTree, is_traced: Sequence[bool], held: Set[int]
) -> None:
    if matched := match(split(old, is_traced)[1], new, is_traceable):
        leaves, changed = matched
        if not changed:
            return
        if all(i in held and is_traceable(leaves[i]) for i in changed):
            raise NumbersChanged(frozenset(changed))
    raise mismatch(old, new, "iterations")


def mismatch(a: PyTree, b: PyTree, between: str) -> TypeError:
    """The error for two trees that had to match. Python can help only with metadata."""
    changes = []
    for difference in differences(a, b):
        sides = flatten((difference.left, difference.right))[0]
        moves_arrays = difference.kind == "structure" and any(map(is_shaped, sides))
        if moves_arrays or (difference.kind == "shape" and between == "iterations"):
            return TypeError(
                f"The arrays must keep their structure and shapes between {between}, "
                f"but at {difference}."
            )
        are_traceable = is_traceable(difference.left) and is_traceable(difference.right)
        if differs_in_form(difference) and not are_traceable:
            changes.append(difference)
    detail = changes[0] if changes else first_difference(a, b)
    return MetadataChanged(f"metadata differs between {between} ({detail})")
