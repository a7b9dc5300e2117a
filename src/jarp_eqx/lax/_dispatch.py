"""The three ways to run a call, in the order in which they are tried.

1. `jax.lax` traces every number, as it would by itself.
2. If that fails, the numbers in modules are metadata, as under `filter_jit`.
3. If tracing needs a concrete value, the callbacks run in Python.
"""

import sys
import traceback
from collections.abc import Callable, Sequence, Set
from typing import Any

import jax
from jaxtyping import PyTree

from jarp_eqx._internals import is_staging, jit_is_disabled
from jarp_eqx._transforms._fallback import (
    NEEDS_SCALAR,
    Failure,
    MetadataChanged,
    as_seen_by_jax,
    cause_of,
    failure_of,
    with_fallback,
)
from jarp_eqx.lax._attempt import Attempt, InJax
from jarp_eqx.lax._callback import Callback, NumbersChanged
from jarp_eqx.lax._operands import Operands, is_number
from jarp_eqx.lax._python import PythonCall

InPython = Callable[[Sequence[Callable[..., Any]], PythonCall], PyTree]


def dispatch(
    wrapper: Callable[..., Any],
    callbacks: Sequence[Callback],
    trees: tuple[PyTree, ...],
    in_jax: InJax,
    in_python: InPython,
    *,
    has_xs: bool = False,
    has_index: bool = False,
) -> PyTree:
    """Run one call of `wrapper`, a function of `jarp.lax`.

    Args:
        wrapper: The function that messages name.
        callbacks: The user's functions. The first one gives the form of the result.
        trees: The operands of the callbacks.
        in_jax: Calls `jax.lax`.
        in_python: Does the same job in Python.
        has_xs: Whether the last operand is mapped over.
        has_index: Whether the callbacks take a loop's index before the operands.
    """
    operands = Operands(trees, has_xs, has_index)
    first = Attempt(callbacks, operands)

    def failure() -> Failure:
        return failure_of(first.program, operands.traced)

    def held_before() -> Set[int]:
        return failure().held if first.program.failures else frozenset()

    def holding(held: Set[int]) -> PyTree:
        while True:
            try:
                attempt = Attempt(callbacks, Operands(trees, has_xs, has_index, held))
                result = attempt.run(in_jax)
            except NumbersChanged as changed:
                held = held - changed.positions
            else:
                failure().held = held
                return result

    def traced() -> PyTree:
        if held := held_before():
            return holding(held)
        try:
            return first.run(in_jax)
        except Exception as error:
            if not operands.numbers or isinstance(error, MetadataChanged):
                raise
            # Raised outside this block, the next error is not chained to this one.
            errors = [error]
        try:
            return holding(set(operands.numbers))
        except Exception as error:
            if _shows_numbers_were_the_cause(errors[0], error):
                failure().held = set(operands.numbers)
                raise
        raise errors.pop()

    def python(cause: str = "") -> PyTree:
        # Under an outer jit, `i + 1` stays concrete only if `i` is a NumPy scalar.
        uses_numpy = cause in NEEDS_SCALAR or is_staging()
        call = PythonCall(operands, bool(held_before()), uses_numpy)
        fns = as_seen_by_jax([callback.fn for callback in callbacks])
        return call.finish(in_python(fns, call))

    if jit_is_disabled():
        earlier = sys.exception()
        try:
            return python()
        except Exception as error:
            if not cause_of(error, earlier):
                raise
        with jax.disable_jit(False):  # `vmap`, say, traces the predicate
            return traced()
    return with_fallback(wrapper, first.program, operands.traced, traced, python)


def _shows_numbers_were_the_cause(first: Exception, second: Exception) -> bool:
    """Whether holding the numbers got the callbacks past the first error."""
    if isinstance(second, AttributeError) and is_number(second.obj):
        return False  # as for `self.steps.astype(float)`, which needs an array

    def place(error: Exception) -> tuple[object, ...]:
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        return type(error), frame.f_code, line

    return place(first) != place(second)
