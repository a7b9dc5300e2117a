"""`while_loop` and `fori_loop`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jarp_eqx._core._contexts import Mode, checkpoint_mode
from jarp_eqx._transforms._errors import call_with_callbacks
from jarp_eqx._transforms._fallback import as_seen_by_jax
from jarp_eqx.lax._boundary import (
    Boundary,
    Expect,
    TracedLeaves,
    as_callback,
    dispatch,
    require,
    until_stable,
    untraced,
)

_T = TypeVar("_T")

_Condition = Callable[[PyTree], ArrayLike]
_Callbacks = tuple[_Condition, Callable[[PyTree], PyTree]]
# A bound as a Python int with its dtype, if that is not weak; or as it was given.
_Bound = tuple[Any, np.dtype | None]
_Settings = tuple[Callable[..., PyTree], tuple[_Bound, _Bound], int | bool | None]


def _trace_loop(
    loop: Callable[..., TracedLeaves],
    init: PyTree,
    body_fun: Callable[..., PyTree],
    cond_fun: _Condition | None = None,
) -> PyTree:
    def attempt(promoted: set[int]) -> PyTree:
        boundary = Boundary(init, promoted)

        def body(*args: Any) -> TracedLeaves:
            carry = body_fun(*args[:-1], boundary.fill(args[-1]))
            return boundary.cross(carry, "iterations", fixed_shapes=True)

        callbacks: list[Callable[..., object]]
        callbacks = [as_callback(body_fun, body, 2 if cond_fun is None else 1)]
        if cond_fun is not None:
            holds = functools.partial(_holds, cond_fun)
            callbacks.append(
                as_callback(cond_fun, lambda c: holds(boundary.fill(c)), 1)
            )
        start = functools.partial(loop, boundary.take(init))
        return boundary.fill(call_with_callbacks(start, callbacks))

    return until_stable(attempt)


def _holds(cond_fun: _Condition, carry: PyTree) -> ArrayLike:
    pred = cond_fun(carry)
    require("the result of while_loop() cond_fun", pred, Expect.BOOL)
    return pred


def _loop_while(
    init: TracedLeaves,
    body: Callable[[TracedLeaves], TracedLeaves],
    cond: Callable[[TracedLeaves], Array],
) -> TracedLeaves:
    if checkpoint_mode.value == Mode():
        return jax.lax.while_loop(cond, body, init)

    # JAX miscounts a batched loop whose condition has effects, so the body tests it.
    def step(state: tuple[Array, TracedLeaves]) -> tuple[Array, TracedLeaves]:
        carry = body(state[1])
        return cond(carry), carry

    return jax.lax.while_loop(lambda state: state[0], step, (cond(init), init))[1]


def _while_loop(callbacks: _Callbacks, init: PyTree) -> PyTree:
    cond_fun, body_fun = callbacks
    return _trace_loop(_loop_while, init, body_fun, cond_fun)


def _while_loop_in_python(callbacks: _Callbacks, carry: PyTree) -> PyTree:
    cond_fun, body_fun = callbacks
    while _holds(cond_fun, as_seen_by_jax(carry)):
        carry = as_seen_by_jax(body_fun(carry))
    return carry


def while_loop(
    cond_fun: Callable[[_T], ArrayLike], body_fun: Callable[[_T], _T], init_val: _T
) -> _T:
    """Apply `body_fun` while `cond_fun` holds, as `jax.lax.while_loop` does.

    Examples:
        >>> double = lambda c: (2 * c[0], c[1])
        >>> jarp.lax.while_loop(lambda c: c[0] < 5, double, (1, "m"))
        (Array(8, dtype=int32, weak_type=True), 'm')
    """
    require("while_loop() cond_fun", cond_fun, Expect.FUNCTION)
    require("while_loop() body_fun", body_fun, Expect.FUNCTION)
    callbacks = cond_fun, body_fun
    return dispatch(while_loop, _while_loop, _while_loop_in_python, callbacks, init_val)


def _hold_static(bound: Any) -> _Bound:
    """Keep a concrete bound from being traced: JAX can then differentiate the loop."""
    if jax.export.is_symbolic_dim(bound):
        bound = jnp.asarray(bound)
    if isinstance(bound, jax.core.Tracer) and bound.to_concrete_value() is None:
        return bound, None
    aval = jax.typeof(bound)
    return int(bound), None if aval.weak_type else aval.dtype


def _fori_loop(settings: _Settings, init: PyTree) -> PyTree:
    body_fun, bounds, unroll = settings
    lower, upper = (x if dtype is None else np.array(x, dtype) for x, dtype in bounds)

    def loop(
        init: TracedLeaves, body: Callable[[Array, TracedLeaves], TracedLeaves]
    ) -> TracedLeaves:
        return jax.lax.fori_loop(lower, upper, body, init, unroll=unroll)

    return _trace_loop(loop, init, body_fun)


def _fori_loop_in_python(settings: _Settings, carry: PyTree) -> PyTree:
    body_fun, ((lower, _), (upper, _)), _ = settings
    for i in range(lower, upper):
        carry = as_seen_by_jax(body_fun(i, carry))
    return carry


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, _T], _T],
    init_val: _T,
    *,
    unroll: int | bool | None = None,
) -> _T:
    """Apply `body_fun(i, carry)` for `i` in a range, as `jax.lax.fori_loop` does.

    Examples:
        >>> jarp.lax.fori_loop(0, 4, lambda i, c: (c[0] + i, c[1]), (0, "sum"))
        (Array(6, dtype=int32, weak_type=True), 'sum')
    """
    require("fori_loop() lower", lower, Expect.INTEGER)
    require("fori_loop() upper", upper, Expect.INTEGER)
    require("fori_loop() body_fun", body_fun, Expect.FUNCTION)
    settings = body_fun, (_hold_static(lower), _hold_static(upper)), untraced(unroll)
    return dispatch(fori_loop, _fori_loop, _fori_loop_in_python, settings, init_val)
