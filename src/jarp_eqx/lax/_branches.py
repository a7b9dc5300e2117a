"""`cond` and `switch`."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
from jax.typing import ArrayLike

from jarp_eqx._transforms._failed_trace import call_with_callbacks
from jarp_eqx._transforms._fallback import as_seen_by_jax
from jarp_eqx._transforms._signature import name_of, named
from jarp_eqx.lax._arguments import Expect, refuse, require
from jarp_eqx.lax._boundary import Boundary, until_stable
from jarp_eqx.lax._dispatch import dispatch

_T = TypeVar("_T")
_UNSET: Any = object()


def _trace_branches(
    choose: Callable[..., Any], branches: Sequence[Any], operands: tuple[Any, ...]
) -> Any:
    inputs = Boundary(operands)

    def attempt(promoted: set[int]) -> Any:
        first: list[Boundary] = []  # the first branch traced decides the result's form

        def lift(branch: Any) -> Callable[..., Any]:
            def lifted(*operands: Any) -> Any:
                result = branch(*inputs.fill(operands))
                if not first:
                    first.append(Boundary(result, promoted))
                return first[0].cross(result, "branches")

            return named(lifted, name_of(branch))

        result = call_with_callbacks(
            lambda *fns: choose(fns, inputs.hollow(operands)), list(map(lift, branches))
        )
        return first[0].fill(result)

    return until_stable(attempt)


def _cond(branches: Any, inputs: Any) -> Any:
    pred, operands = inputs
    return _trace_branches(
        lambda fns, xs: jax.lax.cond(pred, *fns, *xs), branches, operands
    )


def _cond_in_python(branches: Any, inputs: Any) -> Any:
    pred, operands = inputs
    return as_seen_by_jax(branches[0 if pred else 1](*operands))


def _switch(branches: Any, inputs: Any) -> Any:
    index, operands = inputs
    return _trace_branches(
        lambda fns, xs: jax.lax.switch(index, fns, *xs), branches, operands
    )


def _switch_in_python(branches: Any, inputs: Any) -> Any:
    index, operands = inputs
    last = len(branches) - 1
    branch = branches[last and min(max(operator.index(index), 0), last)]
    return as_seen_by_jax(branch(*operands))


def _operands(positional: tuple[Any, ...], operand: Any) -> tuple[Any, ...]:
    if operand is _UNSET:
        return positional
    if positional:
        raise TypeError("Pass operands by position or as `operand=`, not both ways.")
    return (operand,)


def _call_with(position: int, fn: Callable[[Any], Any], *operands: Any) -> Any:
    return fn(operands[position])


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., _T],
    false_fun: Callable[..., _T],
    *operands: Any,
    operand: Any = _UNSET,
) -> _T:
    """Apply `true_fun` or `false_fun` to the operands, as `jax.lax.cond` does.

    Examples:
        >>> state = {"x": 4.0, "unit": "m"}
        >>> jarp.lax.cond(True, lambda s: s | {"x": -s["x"]}, lambda s: s, state)
        {'unit': 'm', 'x': Array(-4., dtype=float32, weak_type=True)}
    """
    if not callable(true_fun) and len(operands) == 2 and callable(operands[1]):
        # JAX's older form, with each function after an operand of its own.
        require("cond() true_fun", false_fun, Expect.FUNCTION)
        true_fun, false_fun, operands = (
            eqx.Partial(_call_with, 0, false_fun),
            eqx.Partial(_call_with, 1, operands[1]),
            (true_fun, operands[0]),
        )
    require("cond() pred", pred, Expect.PREDICATE)
    require("cond() true_fun", true_fun, Expect.FUNCTION)
    require("cond() false_fun", false_fun, Expect.FUNCTION)
    if isinstance(pred, float):  # as a float32, a tiny one would be zero
        pred = pred != 0
    inputs = pred, _operands(operands, operand)
    return dispatch("cond", _cond, _cond_in_python, (true_fun, false_fun), inputs)


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., _T]],
    *operands: Any,
    operand: Any = _UNSET,
) -> _T:
    """Apply the branch at `index`, clamped into range, as `jax.lax.switch` does.

    Examples:
        >>> jarp.lax.switch(5, [jnp.floor, jnp.ceil], jnp.array(1.5))
        Array(2., dtype=float32, weak_type=True)
    """
    require("switch() index", index, Expect.INTEGER)
    listed = tuple(branches) if isinstance(branches, Iterable) else ()
    if not listed:
        raise refuse("switch() branches", branches, "a non-empty list of functions")
    for position, branch in enumerate(listed):
        require(f"switch() branches[{position}]", branch, Expect.FUNCTION)
    inputs = index, _operands(operands, operand)
    return dispatch("switch", _switch, _switch_in_python, listed, inputs)
