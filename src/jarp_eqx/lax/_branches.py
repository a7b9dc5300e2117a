"""`cond`, `switch` and `first_true_index`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx._core._arrays import MAX_FUSED, stack_arrays
from jarp_eqx._transforms._errors import call_with_callbacks
from jarp_eqx._transforms._fallback import as_seen_by_jax
from jarp_eqx.lax._boundary import (
    Boundary,
    Expect,
    TracedLeaves,
    as_callback,
    dispatch,
    is_number,
    refuse,
    require,
    until_stable,
)

_T = TypeVar("_T")


_UNSET: Any = object()

_Branches = Sequence[Callable[..., PyTree]]
_Inputs = tuple[Any, tuple[PyTree, ...]]  # the predicate or index, and the operands


def _trace_branches(
    branch_in_jax: Callable[..., TracedLeaves],
    branches: _Branches,
    operands: tuple[PyTree, ...],
) -> PyTree:
    inputs = list(map(Boundary, operands))

    def attempt(promoted: set[int]) -> PyTree:
        first: list[Boundary] = []  # the first branch traced decides the result's form

        def lift(branch: Callable[..., PyTree]) -> Callable[..., TracedLeaves]:
            def lifted(*operands: TracedLeaves) -> TracedLeaves:
                result = branch(*map(Boundary.fill, inputs, operands))
                if not first:
                    first.append(Boundary(result, promoted))
                return first[0].cross(result, "branches")

            return as_callback(branch, lifted, len(inputs))

        traced = list(map(Boundary.take, inputs, operands))
        result = call_with_callbacks(
            lambda *fns: branch_in_jax(fns, traced), list(map(lift, branches))
        )
        return first[0].fill(result)

    return until_stable(attempt)


def _cond(branches: _Branches, inputs: _Inputs) -> PyTree:
    pred, operands = inputs
    return _trace_branches(
        lambda fns, xs: jax.lax.cond(pred, *fns, *xs), branches, operands
    )


def _cond_in_python(branches: _Branches, inputs: _Inputs) -> PyTree:
    pred, operands = inputs
    return as_seen_by_jax(branches[0 if pred else 1](*operands))


def _switch(branches: _Branches, inputs: _Inputs) -> PyTree:
    index, operands = inputs
    return _trace_branches(
        lambda fns, xs: jax.lax.switch(index, fns, *xs), branches, operands
    )


def _switch_in_python(branches: _Branches, inputs: _Inputs) -> PyTree:
    index, operands = inputs
    last = len(branches) - 1
    branch = branches[last and min(max(int(index), 0), last)]
    return as_seen_by_jax(branch(*operands))


def _operands(positional: tuple[PyTree, ...], operand: PyTree) -> tuple[PyTree, ...]:
    if operand is _UNSET:
        return positional
    if positional:
        raise TypeError("Pass operands by position or as `operand=`, not both ways.")
    return (operand,)


def _call_with(position: int, fn: Callable[[PyTree], _T], *operands: PyTree) -> _T:
    return fn(operands[position])


def cond(
    pred: ArrayLike,
    true_fun: Callable[..., _T],
    false_fun: Callable[..., _T],
    *operands: PyTree,
    operand: PyTree = _UNSET,
) -> _T:
    """Apply `true_fun` or `false_fun` to the operands, as `jax.lax.cond` does.

    Examples:
        >>> state = {"x": 4.0, "unit": "m"}
        >>> jarp.lax.cond(True, lambda s: s | {"x": -s["x"]}, lambda s: s, state)
        {'unit': 'm', 'x': Array(-4., dtype=float32, weak_type=True)}
    """
    # JAX's older form has each function after an operand of its own.
    if (
        is_older := not callable(true_fun)
        and len(operands) == 2
        and callable(operands[1])
    ):
        require("cond() true_fun", false_fun, Expect.FUNCTION)
        true_fun, false_fun, operands = (
            eqx.Partial(_call_with, 0, false_fun),
            eqx.Partial(_call_with, 1, operands[1]),
            (true_fun, operands[0]),
        )
    require("cond() pred", pred, Expect.REAL)
    require("cond() true_fun", true_fun, Expect.FUNCTION)
    require("cond() false_fun", false_fun, Expect.FUNCTION)
    if is_number(pred) or isinstance(pred, np.ndarray | np.generic):
        pred = pred != 0  # in 32 bits, a tiny or a huge one could be zero
    inputs = pred, _operands(operands, operand)
    return dispatch(
        cond,
        _cond,
        _cond_in_python,
        (true_fun, false_fun),
        inputs,
        jax_traces_anew=is_older,
    )


def switch(
    index: ArrayLike,
    branches: Sequence[Callable[..., _T]],
    *operands: PyTree,
    operand: PyTree = _UNSET,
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
        require(f"switch() branches.{position}", branch, Expect.FUNCTION)
    inputs = index, _operands(operands, operand)
    if len(listed) == 1:  # JAX just calls it
        return _switch_in_python(listed, as_seen_by_jax(inputs))
    return dispatch(switch, _switch, _switch_in_python, listed, inputs)


@jax.jit
def _first_in_stack(stacked: jax.Array) -> jax.Array:
    return jnp.where(stacked.any(axis=0), stacked.argmax(axis=0), len(stacked))


@jax.jit
def _first_in_list(conditions: Sequence[ArrayLike]) -> jax.Array:
    return _first_in_stack(jnp.stack(jnp.broadcast_arrays(*conditions)))


def first_true_index(conditions: Sequence[ArrayLike] | jax.Array) -> jax.Array:
    """Give the index of the first true condition, at each position.

    Args:
        conditions: Boolean scalars or arrays that broadcast together, in order; or
            one array with the conditions along its first axis.

    Returns:
        The indices, with `len(conditions)` where no condition is true.

    Examples:
        >>> score = jnp.array([0.95, 0.6, 0.1])
        >>> jarp.lax.first_true_index([score > 0.9, score > 0.5])
        Array([0, 1, 2], dtype=int32)
    """
    is_list = isinstance(conditions, Sequence)
    if not is_list:
        require("first_true_index() conditions", conditions, Expect.MASKS)
    if len(conditions) == 0:
        raise ValueError("first_true_index() needs at least one condition, got none.")
    if not is_list:
        return _first_in_stack(conditions)
    for position, condition in enumerate(conditions):
        require(f"first_true_index() conditions.{position}", condition, Expect.MASK)
    shapes = dict.fromkeys(map(jnp.shape, conditions))
    try:
        shape = jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            "first_true_index() conditions must broadcast together, but have the "
            f"shapes {', '.join(map(str, shapes))}."
        ) from None
    if len(conditions) <= MAX_FUSED:
        return _first_in_list(list(conditions))
    return _first_in_stack(
        stack_arrays([jnp.broadcast_to(c, shape) for c in conditions])
    )
