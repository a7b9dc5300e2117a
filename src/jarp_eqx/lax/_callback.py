"""One trace of a callback: what it is given, and what is made of its result."""

import contextlib
import dataclasses
import enum
from collections.abc import Callable, Hashable, Sequence, Set
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
from jax.extend.core import Jaxpr, jaxprs_in_params, primitives
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import flatten, is_shaped
from jarp_eqx._partition._skeleton import split, split_leaves
from jarp_eqx._paths._diff import differences, differs_in_form, first_difference, match
from jarp_eqx._text import described
from jarp_eqx._transforms._fallback import MetadataChanged
from jarp_eqx._transforms._program import Result
from jarp_eqx._transforms._signatures import name_of, positional_names
from jarp_eqx._transforms._tracing import trace_as
from jarp_eqx.lax._checks import Expect, require
from jarp_eqx.lax._operands import (
    Operands,
    Packed,
    is_number,
    is_traceable,
    owners,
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
    """The body changes these held numbers, so they have to be traced after all."""

    def __init__(self, positions: Set[int]) -> None:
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
        in_module: The traced outputs that lie in a module, by index, with its class.
        constants: Those of them that are Python numbers.
        forwarded: Those of them that are an untouched operand, with its index.
    """

    result: Result
    form: Hashable
    paths: tuple[str, ...]
    avals: list[jax.core.AbstractValue]
    in_module: dict[int, type]
    constants: dict[int, object]
    forwarded: dict[int, int] = dataclasses.field(default_factory=dict)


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
    sources = _forwarded_inputs(traced.jaxpr.jaxpr, len(tracers))
    num_carry = len(packed[0].leaves) if role in (Role.BODY, Role.STEP) else 0
    for output in returned.in_module:
        source = sources[output]
        if source is not None and (role is Role.BRANCH or source == output < num_carry):
            # If the body changes a weak dtype, JAX traces it again with the new one.
            now = jax.typeof(tracers[source])
            start = jax.typeof(operands.traced[source])
            if (now.dtype, now.weak_type) == (start.dtype, start.weak_type):
                returned.forwarded[output] = source
    _refuse_trained_floats(callback, operands, index, tracers, returned)
    arrays, _ = inlined(*index, *tracers)
    if role is Role.BRANCH:
        return Packed(arrays, returned.paths, returned.form), returned
    if role in (Role.CONDITION, Role.ROW):
        return arrays[0] if role is Role.CONDITION else arrays, returned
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
    classes = enumerate(compress(owners(treedef), is_traced))
    in_module = {index: cls for index, cls in classes if cls}
    return arrays, Returned(
        Result(skeleton, operands.skeleton.metadata),
        form=skeleton.key(),
        paths=paths_of(result, is_traced) if role is Role.BRANCH else (),
        avals=list(map(jax.typeof, arrays)),
        in_module=in_module,
        constants={i: arrays[i] for i in in_module if is_number(arrays[i])},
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
            raise NumbersChanged(set(changed))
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


def _forwarded_inputs(jaxpr: Jaxpr, num_inputs: int) -> list[int | None]:
    """For each output of a program, which of its last inputs it is, if it is one.

    A value counts as untouched when it has only passed through `jit` or `checkpoint`.
    """
    inputs = jaxpr.invars[len(jaxpr.invars) - num_inputs :]
    sources: dict[int, int | None] = {id(var): i for i, var in enumerate(inputs)}
    for equation in jaxpr.eqns:
        if equation.primitive in (primitives.jit_p, primitives.remat_p):
            (inner,) = jaxprs_in_params(equation.params)
            inner_sources = _forwarded_inputs(inner, len(equation.invars))
            for var, i in zip(equation.outvars, inner_sources, strict=True):
                if i is not None:
                    sources[id(var)] = sources.get(id(equation.invars[i]))
    return [sources.get(id(var)) for var in jaxpr.outvars]


def _refuse_trained_floats(
    callback: Callback,
    operands: Operands,
    index: Sequence[Array],
    tracers: Sequence[Array],
    returned: Returned,
) -> None:
    """Fail if a float in a module changed only because it was traced.

    `filter_grad` takes a traced float for a weight, and a training step then moves it.
    So call `fn` once more with the Python float, and see whether that comes back. The
    error leads to another attempt, with the numbers in modules as metadata.
    """
    fn, role = callback
    changed = {
        i: operands.traced[i]
        for i, cls in operands.protected_floats().items()
        if i not in returned.forwarded.values() and cls in returned.in_module.values()
    }
    leaves: list[object] = []

    def call_with_floats() -> None:
        with contextlib.suppress(Exception):  # then `fn` needs them to be arrays
            mixed = [changed.get(i, tracer) for i, tracer in enumerate(tracers)]
            leaves.extend(flatten(fn(*index, *operands.fill(mixed)))[0])

    if changed:
        jax.eval_shape(call_with_floats)
    if role in (Role.BODY, Role.STEP):
        # The old value may well be kept elsewhere, so look only at its place in the
        # carry. The carry comes first both in the operands and in the result.
        in_place = enumerate(compress(leaves, operands.is_traced[: operands.sizes[0]]))
        leaves = [leaf for i, leaf in in_place if leaf is operands.traced[i]]
    if set(map(id, leaves)) & set(map(id, changed.values())):
        raise TypeError(f"{name_of(fn)} takes a float in a module for a weight.")
