"""The compiled path: trace the callbacks, and run them through `jax.lax`.

JAX gets a stand-in for each callback, and only the traced leaves of each tree. A
stand-in lives as long as its callback, so JAX's own cache decides when to trace again.
"""

import contextvars
import dataclasses
import enum
import itertools
import types
from collections.abc import Callable, Hashable, Sequence, Set
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
from jaxtyping import Array, PyTree

from jarp_eqx._internals import is_staging
from jarp_eqx._partition._arrays import abstract, flatten, is_shaped
from jarp_eqx._partition._metadata import is_hashable, same
from jarp_eqx._partition._skeleton import split, split_leaves
from jarp_eqx._paths._diff import differences, differs_in_form, first_difference, match
from jarp_eqx._text import described
from jarp_eqx._transforms._fallback import MetadataChanged
from jarp_eqx._transforms._program import Program, Result, find_program, own_copies
from jarp_eqx._transforms._retrace import outline, watch_numbers
from jarp_eqx._transforms._signatures import positional_names
from jarp_eqx._transforms._tracing import posing_as, trace_as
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


# Takes the stand-ins and the packed operands, and calls `jax.lax`.
InJax = Callable[[Sequence[Callable[..., Any]], Sequence[Packed]], PyTree]


class _StandIn:
    """The function that JAX gets for a callback, and what its traces returned.

    The function finds the callback in the running attempt, so that JAX's cache keeps
    no callback alive.
    """

    def __init__(self, callback: Callback, operands: Operands) -> None:
        self.renew(callback, operands)

    def renew(self, callback: Callback, operands: Operands) -> None:
        """Make JAX forget its traces, by giving it a function that it has not seen."""
        key = self.key = id(callback.fn), callback.role
        names = positional_names(callback.fn, operands.has_index + len(operands.trees))
        self.function = posing_as(
            callback.fn, lambda *args: _running.get().trace(key, args), names
        )
        self.returned: Returned | None = None


class _Plan(NamedTuple):
    stand_ins: list[_StandIn]
    paths: list[tuple[str, ...]]


def _program_for(
    callbacks: Sequence[Callback],
    operands: Operands,
    kind: Hashable,
    build: Callable[[], object],
) -> Program:
    """Find what is kept for these very callbacks, and operands of this form.

    As in JAX, a new object is a new callback, even a method bound to an equal module.
    JAX refuses a callback that is unhashable, such as a module that holds arrays. Its
    arrays become constants of the trace, so nothing is kept for it.
    """
    fns, roles = zip(*callbacks, strict=True)
    if not all(map(is_hashable, fns)):
        return Program(operands.skeleton, build())
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in operands.traced)
    contents = [split(fn)[1].key() for fn in fns if type(fn) is not types.FunctionType]
    key = kind, roles, operands.has_index, shapes, *contents
    return find_program(operands.skeleton, key, build, only_for=fns)


class Attempt:
    """One call of `jax.lax`, for one choice of the leaves to trace."""

    def __init__(self, callbacks: Sequence[Callback], operands: Operands) -> None:
        self._callbacks, self.operands = callbacks, operands
        self._traced_now: dict[tuple[int, Role], Returned] = {}
        self.program = _program_for(callbacks, operands, _Plan, self._plan)
        plan: _Plan = self.program.compiled
        self._stand_ins, self._paths = plan

    def _plan(self) -> _Plan:
        operands = self.operands

        def stand_in(callback: Callback) -> _StandIn:
            build = lambda: _StandIn(callback, operands)  # noqa: E731
            return _program_for([callback], operands, _StandIn, build).compiled

        return _Plan(list(map(stand_in, self._callbacks)), operands.paths())

    def run(self, in_jax: InJax) -> PyTree:
        leaves = iter(own_copies(self.operands.traced))
        packed = [Packed([*itertools.islice(leaves, len(p))], p) for p in self._paths]
        functions = [stand_in.function for stand_in in self._stand_ins]
        token = _running.set(self)
        try:
            arrays = jax.tree.leaves(in_jax(functions, packed))
        except TypeError:
            self._compare_branches(self._returned())
            raise
        finally:
            _running.reset(token)
            returned = self._returned()
            if self._traced_now:
                self._renew_ambiguous()
        for index, number in returned[0].numbers.items():
            if all(same(number, other.numbers.get(index)) for other in returned[1:]):
                arrays[index] = number  # the branches agree, so it stays metadata
        if self._traced_now and self.operands.held and not is_staging():
            self._watch_numbers()
        return returned[0].result.fill(arrays, self.operands.skeleton.metadata)

    def trace(self, key: tuple[int, Role], args: Sequence[Any]) -> PyTree:
        position = [stand_in.key for stand_in in self._stand_ins].index(key)
        stand_in, callback = self._stand_ins[position], self._callbacks[position]
        result, returned = trace_callback(callback, self.operands, args)
        # Stored at once, since another thread may get this trace from JAX's cache. If
        # a loop is traced twice for its weak dtypes, the second trace counts.
        if stand_in.returned in (None, self._traced_now.get(key)):
            stand_in.returned = returned
        self._traced_now[key] = returned
        return result

    def _returned(self) -> list[Returned]:
        """What each callback returned: in this call, or in the trace that JAX kept."""
        return [
            returned
            for stand_in in self._stand_ins
            if (returned := self._traced_now.get(stand_in.key, stand_in.returned))
            and stand_in.key[1] is not Role.CONDITION
        ]

    def _renew_ambiguous(self) -> None:
        """Forget two traces that disagree, as with and without 64-bit types.

        A later call could not tell which of them JAX has picked.
        """
        for callback, stand_in in zip(self._callbacks, self._stand_ins, strict=True):
            old, new = stand_in.returned, self._traced_now.get(stand_in.key)
            if old and new and not _agree(old, new):
                stand_in.renew(callback, self.operands)

    def _watch_numbers(self) -> None:
        """Warn if a held number keeps making an eager call compile again."""
        operands, index = self.operands, [None] * self.operands.has_index
        types = [abstract(jax.typeof(leaf)) for leaf in operands.traced]

        def watch(trees: tuple[PyTree, ...]) -> None:
            call = self._callbacks[0].fn, (*index, *trees), {}
            watch_numbers(call, outline(call))

        operands.skeleton.inspect(types, watch)

    def _compare_branches(self, returned: Sequence[Returned]) -> None:
        """Say how two branches differ, if that is why JAX refused them."""
        other = next((r for r in returned if r.form != returned[0].form), None)
        if other is None:
            return

        def look_at(one: Returned, look: Callable[[PyTree], TypeError]) -> TypeError:
            skeleton = one.result.skeleton(self.operands.skeleton.metadata)
            return skeleton.inspect(list(map(abstract, one.avals)), look)

        raise look_at(
            returned[0], lambda a: look_at(other, lambda b: mismatch(a, b, "branches"))
        ) from None


def _agree(a: Returned, b: Returned) -> bool:
    return a.form == b.form and same(a.numbers, b.numbers)


_running: contextvars.ContextVar[Attempt] = contextvars.ContextVar("jarp_eqx.lax")
