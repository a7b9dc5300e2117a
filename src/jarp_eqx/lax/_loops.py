"""`while_loop`, `fori_loop`, `scan` and `map`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx.lax._checks import Expect, require
from jarp_eqx.lax._compiled import Callback, Role
from jarp_eqx.lax._dispatch import dispatch
from jarp_eqx.lax._operands import Packed
from jarp_eqx.lax._python import PythonCall

_Carry = TypeVar("_Carry")
_Functions = Sequence[Callable[..., Any]]


def _while_in_jax(fns: _Functions, packed: Sequence[Packed]) -> Packed:
    (body, cond), (init,) = fns, packed
    return jax.lax.while_loop(cond, body, init)


def _while_in_python(fns: _Functions, call: PythonCall) -> PyTree:
    (body, cond), (carry,) = fns, call.start
    while True:
        pred = cond(call.convert(carry))
        require("the result of while_loop() cond_fun", pred, Expect.BOOL)
        if not pred:
            return carry
        carry = call.convert(body(carry))


def while_loop(
    cond_fun: Callable[[_Carry], ArrayLike],
    body_fun: Callable[[_Carry], _Carry],
    init_val: _Carry,
) -> _Carry:
    """Apply `body_fun` while `cond_fun` holds, as `jax.lax.while_loop` does.

    The carry may hold metadata, such as strings and functions.

    Examples:
        >>> double = lambda c: (2 * c[0], c[1])
        >>> jarp.lax.while_loop(lambda c: c[0] < 5, double, (1, "m"))
        (Array(8, dtype=int32, weak_type=True), 'm')
    """
    require("while_loop() cond_fun", cond_fun, Expect.FUNCTION)
    require("while_loop() body_fun", body_fun, Expect.FUNCTION)
    callbacks = [Callback(body_fun, Role.BODY), Callback(cond_fun, Role.CONDITION)]
    return dispatch(while_loop, callbacks, (init_val,), _while_in_jax, _while_in_python)


def fori_loop(
    lower: ArrayLike,
    upper: ArrayLike,
    body_fun: Callable[[Any, _Carry], _Carry],
    init_val: _Carry,
    *,
    unroll: int | bool | None = None,
) -> _Carry:
    """Apply `body_fun(i, carry)` for `i` in a range, as `jax.lax.fori_loop` does.

    The carry may hold metadata, such as strings and functions.

    Examples:
        >>> jarp.lax.fori_loop(0, 4, lambda i, c: (c[0] + i, c[1]), (0, "sum"))
        (Array(6, dtype=int32, weak_type=True), 'sum')
    """
    require("fori_loop() lower", lower, Expect.REAL)
    require("fori_loop() upper", upper, Expect.REAL)
    require("fori_loop() body_fun", body_fun, Expect.FUNCTION)
    bounds: tuple[Any, Any] = lower, upper

    def in_python(fns: _Functions, call: PythonCall) -> _Carry:
        (body,), (carry,) = fns, call.start
        for i in range(int(bounds[0]), int(bounds[1])):
            carry = call.convert(body(call.convert(i), carry))
        return carry

    return dispatch(
        fori_loop,
        [Callback(body_fun, Role.BODY)],
        (init_val,),
        lambda fns, packed: jax.lax.fori_loop(*bounds, *fns, *packed, unroll=unroll),
        in_python,
        has_index=True,
    )


def scan(
    f: Callable[[_Carry, PyTree], tuple[_Carry, PyTree]],
    init: _Carry,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
) -> tuple[_Carry, PyTree]:
    """Carry state along the leading axis of `xs`, as `jax.lax.scan` does.

    Every step sees the same metadata in `xs`. Metadata in the outputs comes back
    once, and is not stacked.

    Examples:
        >>> def add(total, x):
        ...     return total + x, (total, "before")
        >>> jarp.lax.scan(add, jnp.int32(0), jnp.arange(1, 4))
        (Array(6, dtype=int32), (Array([0, 1, 3], dtype=int32), 'before'))
    """
    require("scan() f", f, Expect.FUNCTION)
    if length is not None:
        require("scan() length", length, Expect.REAL)
    options = length, reverse, unroll, _split_transpose
    return dispatch(
        scan,
        [Callback(f, Role.STEP)],
        (init, xs),
        lambda fns, packed: jax.lax.scan(fns[0], packed[0], packed[1], *options),
        lambda fns, call: call.scan(fns[0], call.start[0], call.start[1], *options[:2]),
        has_xs=True,
    )


def map(
    f: Callable[[PyTree], PyTree], xs: PyTree, *, batch_size: int | None = None
) -> PyTree:
    """Apply `f` along the leading axis of `xs` and stack, as `jax.lax.map` does.

    Metadata in `xs` and in the outputs is treated as in [`scan`][jarp_eqx.lax.scan].

    Examples:
        >>> jarp.lax.map(lambda row: len(row[1]) * row[0], (jnp.arange(3), "ab"))
        Array([0, 2, 4], dtype=int32)
    """
    require("map() f", f, Expect.FUNCTION)

    def in_python(fns: _Functions, call: PythonCall) -> PyTree:
        return call.scan(lambda _, x: ((), fns[0](x)), (), call.start[0])[1]

    return dispatch(
        map,
        [Callback(f, Role.ROW)],
        (xs,),
        lambda fns, packed: jax.lax.map(fns[0], packed[0], batch_size=batch_size),
        in_python,
        has_xs=True,
    )
