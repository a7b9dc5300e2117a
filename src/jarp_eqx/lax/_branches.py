"""`cond`, `switch` and `first_true_index`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx._partition._arrays import stack_arrays
from jarp_eqx.lax._checks import Expect, refuse, require
from jarp_eqx.lax._compiled import Callback, Role
from jarp_eqx.lax._dispatch import dispatch
from jarp_eqx.lax._python import PythonCall

_T = TypeVar("_T")

_UNSET: Any = object()


def _operands(positional: tuple[PyTree, ...], operand: PyTree) -> tuple[PyTree, ...]:
    if operand is _UNSET:
        return positional
    if positional:
        raise TypeError("Pass operands by position or as `operand=`, not both ways.")
    return (operand,)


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
    if not callable(true_fun) and len(operands) == 2 and callable(operands[1]):
        # JAX's older form has each function after an operand of its own.
        true_x, if_true, false_x, if_false = true_fun, false_fun, *operands
        require("cond() true_fun", if_true, Expect.FUNCTION)
        return cond(
            pred, lambda x, _: if_true(x), lambda _, x: if_false(x), true_x, false_x
        )
    require("cond() pred", pred, Expect.REAL)
    require("cond() true_fun", true_fun, Expect.FUNCTION)
    require("cond() false_fun", false_fun, Expect.FUNCTION)
    if type(pred) is int:  # it may not fit 32 bits
        pred = pred != 0
    return dispatch(
        cond,
        [Callback(true_fun, Role.BRANCH), Callback(false_fun, Role.BRANCH)],
        _operands(operands, operand),
        lambda fns, packed: jax.lax.cond(pred, *fns, *packed),
        lambda fns, call: call.convert(fns[0 if pred else 1](*call.start)),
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
    if len(listed) == 1:  # JAX just calls it
        return listed[0](*_operands(operands, operand))

    def in_python(fns: Sequence[Callable[..., _T]], call: PythonCall) -> _T:
        position: Any = index
        return call.convert(fns[min(max(int(position), 0), len(fns) - 1)](*call.start))

    return dispatch(
        switch,
        [Callback(branch, Role.BRANCH) for branch in listed],
        _operands(operands, operand),
        lambda fns, packed: jax.lax.switch(index, fns, *packed),
        in_python,
    )


@jax.jit
def _first_true(stacked: jax.Array) -> jax.Array:
    return jnp.where(stacked.any(axis=0), stacked.argmax(axis=0), len(stacked))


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
        return _first_true(conditions)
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
    return _first_true(stack_arrays([jnp.broadcast_to(c, shape) for c in conditions]))
