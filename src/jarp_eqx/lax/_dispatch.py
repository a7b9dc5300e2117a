"""Run a call through `jax.lax`, or in Python if tracing needs a concrete value.

The numbers in modules are metadata, as under `filter_jit`. If a trace shows that a
loop's body changes some, the body is traced again with those as arrays.
"""

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import PyTree

from jarp_eqx._internals import is_staging, jit_is_disabled
from jarp_eqx._transforms._fallback import (
    NEEDS_SCALAR,
    add_note,
    as_seen_by_jax,
    cause_of,
    failure_of,
    with_fallback,
)
from jarp_eqx.lax._compiled import Attempt, Callback, InJax, NumbersChanged, Role
from jarp_eqx.lax._operands import Operands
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

    def traced() -> PyTree:
        program, attempt = first.program, first
        known = failure_of(program, operands.traced) if program.failures else None
        changed = known.changed if known else frozenset()
        while True:
            if changed:
                attempt = Attempt(callbacks, operands.tracing(changed))
            try:
                return attempt.run(in_jax)
            except NumbersChanged as error:
                changed |= error.positions
                failure_of(program, operands.traced).changed = changed
            except Exception as error:
                _name_numbers(error, callbacks[0].fn, attempt.operands)
                raise

    def python(cause: str = "") -> PyTree:
        # Under an outer jit, `i + 1` stays concrete only if `i` is a NumPy scalar.
        call = PythonCall(operands, uses_numpy=cause in NEEDS_SCALAR or is_staging())
        fns = as_seen_by_jax([callback.fn for callback in callbacks])
        try:
            return as_seen_by_jax(in_python(fns, call))
        except Exception as error:
            _name_numbers(error, callbacks[0].fn, operands)
            raise

    if jit_is_disabled():
        earlier = sys.exception()
        try:
            return python()
        except Exception as error:
            if not cause_of(error, earlier):
                raise
        with jax.disable_jit(False):  # `vmap`, say, traces the predicate
            return traced()
    is_loop = callbacks[0].role is not Role.BRANCH
    return with_fallback(
        wrapper, first.program, operands.traced, traced, python, is_loop=is_loop
    )


# How an error shows the type of a Python number: `'int' object`, or `got -1 (int)`.
_NUMBER_TYPE = re.compile(r"('| \()(bool|int|float|complex)[')]")


def _name_numbers(error: Exception, fn: Callable[..., Any], operands: Operands) -> None:
    """Say in an error which numbers in modules are arrays, and which are not."""
    if operands.held and _NUMBER_TYPE.search(str(error)):
        names = operands.names(fn, operands.held)
        add_note(
            error,
            f"A Python number in a module is metadata, and no array: here {names}. To "
            "use one as an array, as in ~flag or n.astype(float), mark its field "
            "jarp.array().",
        )
    if operands.changed:
        names = operands.names(fn, operands.changed)
        add_note(
            error,
            f"The body changes {names}, so it gets an array there, and no Python "
            "number. Mark the field jarp.array(), with trainable=False if the body "
            "takes gradients.",
        )
