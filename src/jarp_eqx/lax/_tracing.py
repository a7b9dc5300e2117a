"""One attempt to run a call through `jax.lax`.

JAX gets a stand-in for each callback, and only the traced leaves of each tree. A
stand-in lives as long as its callback, so JAX's own cache decides when to trace again.
"""

import contextlib
import contextvars
import dataclasses
import enum
import inspect
import itertools
import types
from collections.abc import Callable, Hashable, Sequence, Set
from itertools import compress
from typing import Any, NamedTuple

import jax
import jax.core
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import abstract, flatten, is_shaped
from jarp_eqx._core._diff import differences, differs_in_form, first_difference, match
from jarp_eqx._core._metadata import fingerprint, is_hashable
from jarp_eqx._core._paths import leaf_paths
from jarp_eqx._core._skeleton import split, split_leaves
from jarp_eqx._text import described
from jarp_eqx._transforms._errors import name_of, named, positional_names, trace_as
from jarp_eqx._transforms._fallback import MetadataChanged
from jarp_eqx._transforms._program import Program, Result, find_program, own_copies
from jarp_eqx.lax._checks import Expect, require
from jarp_eqx.lax._operands import (
    Operands,
    forwarded_inputs,
    is_number,
    is_traceable,
    owners,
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


@dataclasses.dataclass
class Packed:
    """The traced leaves of a tree, which JAX gets in the tree's place.

    JAX shows `paths` in its errors, and refuses two branches whose `form` differs.
    """

    leaves: Sequence[Array]
    paths: tuple[str, ...]
    form: Hashable = None


jax.tree_util.register_pytree_with_keys(
    Packed,
    lambda node: (zip(node.paths, node.leaves, strict=True), (node.paths, node.form)),
    lambda data, leaves: Packed(list(leaves), *data),
    lambda node: (node.leaves, (node.paths, node.form)),
)


def _paths(tree: PyTree, is_traced: Sequence[bool]) -> tuple[str, ...]:
    return tuple(path and f".{path}" for path in compress(leaf_paths(tree), is_traced))


@jax.tree_util.register_static
@dataclasses.dataclass(eq=False)
class _Returned:
    """What a trace of a callback returned, apart from the arrays.

    Attributes:
        form: Equal for outputs with the same structure and metadata.
        in_module: The indices of the traced outputs that lie in a module.
        constants: Those of them that are Python numbers.
        forwarded: Those of them that are an operand, with the operand's index.
    """

    result: Result
    form: Hashable
    paths: tuple[str, ...]
    avals: list[jax.core.AbstractValue]
    in_module: dict[int, type]
    constants: dict[int, object]
    forwarded: dict[int, int] = dataclasses.field(default_factory=dict)

    def summary(self) -> object:
        return self.form, self.forwarded, fingerprint(self.constants)


class _StandIn:
    """The function that JAX gets for a callback, and what its traces returned.

    It knows the callback by id, so that JAX's cache keeps no callback alive.
    """

    def __init__(self, callback: Callback, num_arguments: int) -> None:
        self._key = id(callback.fn), callback.role
        self._name = name_of(callback.fn)
        kind = inspect.Parameter.POSITIONAL_ONLY
        names = positional_names(callback.fn, num_arguments)
        self._signature = inspect.Signature([inspect.Parameter(n, kind) for n in names])
        self.renew()

    def renew(self) -> None:
        """Make JAX forget its traces, by giving it a function that it has not seen."""
        key = self._key
        function: Any = lambda *args: _attempt.get().trace(key, args)  # noqa: E731
        function.__signature__ = self._signature
        self.function = named(function, self._name)
        self.returned: _Returned | None = None


def _program_for(
    fns: Sequence[object],
    operands: Operands,
    key: Hashable,
    build: Callable[[], object],
) -> Program:
    """Find what is kept for these very callbacks, and operands of this form.

    As in JAX, a new object is a new callback, even a method bound to an equal module.
    JAX refuses a callback that is unhashable, such as a module that holds arrays. Its
    arrays become constants of the trace, so nothing is kept for it.
    """
    if not all(map(is_hashable, fns)):
        return Program(operands.skeleton, build())
    shapes = tuple(getattr(leaf, "shape", ()) for leaf in operands.traced)
    contents = [split(fn)[1].key() for fn in fns if type(fn) is not types.FunctionType]
    key = key, shapes, *contents
    return find_program(operands.skeleton, key, build, only_for=fns)


class _Plan(NamedTuple):
    stand_ins: list[_StandIn]
    paths: list[tuple[str, ...]]  # for each operand, those of its traced leaves


class NumbersChanged(Exception):
    """The body changes these held numbers, so they have to be traced after all."""

    def __init__(self, positions: Set[int]) -> None:
        self.positions = positions


# Takes the stand-ins and the packed operands, and calls `jax.lax`.
InJax = Callable[[Sequence[Callable[..., Any]], Sequence[Packed]], PyTree]


class Attempt:
    """One call of `jax.lax`, for one choice of the leaves to trace."""

    def __init__(
        self, callbacks: Sequence[Callback], operands: Operands, has_index: bool
    ) -> None:
        self.callbacks, self.operands, self.has_index = callbacks, operands, has_index
        self._fns = {id(fn): fn for fn, _ in callbacks}
        self._traced_now: dict[tuple[int, Role], _Returned] = {}
        fns, roles = zip(*callbacks, strict=True)
        key = roles, has_index, tuple(operands.numbers)
        self.program = _program_for(fns, operands, key, self._plan)

    def _plan(self) -> _Plan:
        operands, count = self.operands, self.has_index + len(self.operands.trees)

        def stand_in(callback: Callback) -> _StandIn:
            key = callback.role, count, self._floats_to_guard()
            return _program_for(
                [callback.fn], operands, key, lambda: _StandIn(callback, count)
            ).compiled

        flags = iter(operands.is_traced)
        masks = [list(itertools.islice(flags, size)) for size in operands.sizes]
        paths = list(map(_paths, operands.trees, masks))
        return _Plan(list(map(stand_in, self.callbacks)), paths)

    def run(self, in_jax: InJax) -> PyTree:
        plan: _Plan = self.program.compiled
        leaves = iter(own_copies(self.operands.traced))
        packed = [Packed([*itertools.islice(leaves, len(p))], p) for p in plan.paths]
        functions = [stand_in.function for stand_in in plan.stand_ins]
        known = [stand_in.returned for stand_in in plan.stand_ins]
        token = _attempt.set(self)
        try:
            arrays = jax.tree.leaves(in_jax(functions, packed))
        except TypeError:
            self._compare_branches(self._update(known))
            raise
        finally:
            _attempt.reset(token)
            returned = self._update(known)
        for index, value in self._untouched(returned).items():
            arrays[index] = value
        return returned[0].result.fill(arrays, self.operands.skeleton.metadata)

    def _update(self, known: Sequence[_Returned | None]) -> list[_Returned]:
        """What each callback returned: in this call, or in the trace that JAX kept."""
        returned = []
        stand_ins = self.program.compiled.stand_ins
        for (fn, role), stand_in, old in zip(
            self.callbacks, stand_ins, known, strict=True
        ):
            new = self._traced_now.get((id(fn), role), old)
            if old is None:
                stand_in.returned = new
            elif new is not old and new and new.summary() != old.summary():
                # JAX now has two traces, as with and without 64-bit types, and a later
                # call could not tell which of them it got.
                stand_in.renew()
            if new is not None and role is not Role.CONDITION:
                returned.append(new)
        return returned

    def _untouched(self, returned: Sequence[_Returned]) -> dict[int, object]:
        """The numbers that every callback handed back, by their index in the output."""
        operands, first = self.operands, returned[0]
        role = self.callbacks[0].role
        untouched: dict[int, object] = {}
        positions = operands.positions if first.forwarded else []
        for index, source in first.forwarded.items():
            value = operands.traced[source]
            is_number = positions[source] in operands.numbers
            # A tracer may stand for a number of an enclosing loop.
            if (is_number or isinstance(value, jax.core.Tracer)) and all(
                other.forwarded.get(index) == source for other in returned
            ):
                untouched[index] = value
        if role is Role.BRANCH:
            # A held number is metadata, for which an equal value is the same value.
            identify = fingerprint if operands.held else id
            for index, value in first.constants.items():
                if len({identify(r.constants.get(index)) for r in returned}) == 1:
                    untouched[index] = value
        return untouched

    def _compare_branches(self, returned: Sequence[_Returned]) -> None:
        other = next((r for r in returned if r.form != returned[0].form), None)
        if other is None:
            return
        given, first = self.operands.skeleton.metadata, returned[0]

        def look_at(one: _Returned, look: Callable[[PyTree], TypeError]) -> TypeError:
            shapes = list(map(abstract, one.avals))
            return one.result.skeleton(given).inspect(shapes, look)

        raise look_at(
            first, lambda a: look_at(other, lambda b: _mismatch(a, b, "branches"))
        ) from None

    def trace(self, key: tuple[int, Role], args: Sequence[Any]) -> PyTree:
        """What JAX runs in place of a callback."""
        fn, role = self._fns[key[0]], key[1]
        tracers, packed = jax.tree.leaves(args), args[self.has_index :]
        names = positional_names(fn, len(args))
        paths = [[""]] * self.has_index + [node.paths for node in packed]
        paths = [n + path for n, own in zip(names, paths, strict=True) for path in own]
        run = lambda *leaves: self._run_callback(fn, role, leaves)  # noqa: E731
        inlined, traced = trace_as(fn, run, paths, tracers)
        returned: _Returned = traced.out_info[1]
        sources = forwarded_inputs(traced.jaxpr.jaxpr, len(tracers))
        returned.forwarded = self._forwarded(role, returned, sources, tracers)
        self._guard_floats(fn, returned, tracers)
        self._traced_now[key] = returned
        arrays, _ = inlined(*tracers)
        match role:
            case Role.CONDITION:
                return arrays[0]
            case Role.ROW:
                return arrays
            case Role.BRANCH:
                return Packed(arrays, returned.paths, returned.form)
        size = len(packed[0].leaves)
        carry = Packed(arrays[:size], packed[0].paths)
        return carry if role is Role.BODY else (carry, arrays[size:])

    def _call(self, fn: Callable[..., PyTree], leaves: Sequence[object]) -> PyTree:
        trees = self.operands.skeleton.snapshot().fill(leaves[self.has_index :])
        return fn(*leaves[: self.has_index], *trees)

    def _run_callback(
        self, fn: Callable[..., PyTree], role: Role, tracers: Sequence[Array]
    ) -> tuple[list[Array], _Returned]:
        result = self._call(fn, tracers)
        if role is Role.CONDITION:
            require("the result of while_loop() cond_fun", result, Expect.BOOL)
        is_traced, output = [], result
        if role in (Role.BODY, Role.STEP):
            carry, output = unpair(result) if role is Role.STEP else (result, ())
            is_traced = self._check_carry(carry, tracers[self.has_index :])
        is_traced += self.operands.traced_in_output(output)
        leaves, treedef = flatten(result)
        arrays, skeleton = split_leaves(leaves, treedef, is_traced)
        classes = enumerate(compress(owners(treedef), is_traced))
        in_module = {index: cls for index, cls in classes if cls}
        return arrays, _Returned(
            Result(skeleton, self.operands.skeleton.metadata),
            form=skeleton.key(),
            paths=_paths(result, is_traced) if role is Role.BRANCH else (),
            avals=list(map(jax.typeof, arrays)),
            in_module=in_module,
            constants={i: arrays[i] for i in in_module if is_number(arrays[i])},
        )

    def _check_carry(self, new: PyTree, tracers: Sequence[Array]) -> list[bool]:
        """Check that a carry kept its form, and say which of its leaves are traced."""
        operands = self.operands
        old, is_traced = operands.skeleton.fill(tracers)[0], operands.is_traced
        is_traced = is_traced[: operands.sizes[0]]
        if matched := match(split(old, is_traced)[1], new, is_traceable):
            leaves, changed = matched
            if not changed:
                return is_traced
            if all(i in operands.held and is_traceable(leaves[i]) for i in changed):
                raise NumbersChanged(set(changed))
        raise _mismatch(old, new, "iterations")

    def _forwarded(
        self,
        role: Role,
        returned: _Returned,
        sources: Sequence[int | None],
        tracers: Sequence[Array],
    ) -> dict[int, int]:
        """The outputs in modules that are operands come back, and which operands."""
        is_loop = role in (Role.BODY, Role.STEP)
        carry_size = sum(self.operands.is_traced[: sum(self.operands.sizes[:1])])
        forwarded = {}
        for index in returned.in_module:
            if (source := sources[index]) is None:
                continue
            operand = source - self.has_index
            if role is Role.BRANCH or (is_loop and operand == index < carry_size):
                # JAX traces a loop again with another dtype if a weak one changed.
                now = jax.typeof(tracers[source])
                start = jax.typeof(self.operands.traced[operand])
                if (now.dtype, now.weak_type) == (start.dtype, start.weak_type):
                    forwarded[index] = operand
        return forwarded

    def _floats_to_guard(self) -> tuple[int, ...]:
        """The traced floats in modules, if `jax.lax` sets no result for this call."""
        operands = self.operands
        if operands.held or not operands.jax_would_refuse:
            return ()
        return tuple(
            index
            for index, position in enumerate(operands.positions)
            if position in operands.numbers
            and isinstance(operands.traced[index], float)
        )

    def _guard_floats(
        self, fn: Callable[..., PyTree], returned: _Returned, tracers: Sequence[Array]
    ) -> None:
        """Fail if a float changed only because it was traced.

        `filter_grad` takes a traced float for a weight, and a training step then moves
        it. So call `fn` once more with the Python float, and see whether it comes back.
        """
        operands, positions = self.operands, self.operands.positions
        changed = {
            self.has_index + index: operands.traced[index]
            for index in self._floats_to_guard()
            if index not in returned.forwarded.values()
            and operands.numbers[positions[index]] in returned.in_module.values()
        }
        returned_ids: set[int] = set()

        def call_with_floats(leaves: Sequence[Array]) -> None:
            with contextlib.suppress(Exception):  # then `fn` needs them to be arrays
                mixed = [changed.get(i, leaf) for i, leaf in enumerate(leaves)]
                returned_ids.update(map(id, flatten(self._call(fn, mixed))[0]))

        if changed:
            jax.eval_shape(call_with_floats, tracers)
        if not returned_ids.isdisjoint(map(id, changed.values())):
            raise TypeError(f"{name_of(fn)} takes a float in a module for a weight.")


_attempt: contextvars.ContextVar[Attempt] = contextvars.ContextVar("jarp_eqx.lax")


def unpair(result: object) -> tuple[PyTree, PyTree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"scan() f must return a pair (carry, output), got {described(result)}."
        )
    return result[0], result[1]


def _mismatch(a: PyTree, b: PyTree, between: str) -> TypeError:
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
