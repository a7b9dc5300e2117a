"""Let a trace finish before its error is raised.

JAX never frees a trace that ends in an exception, nor the arrays that it captured.
Falling back makes such traces routine.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jarp_eqx._transforms._signature import named
from jarp_eqx.tree._metadata import Box


def call_with_callbacks(
    call: Callable[..., Any], callbacks: Sequence[Callable[..., Any]]
) -> Any:
    """Run `call(*callbacks)`, which must refuse a result of a wholly new structure."""
    errors: list[Exception] = []

    def finishing(callback: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            try:
                if not errors:
                    return callback(*args)
            except Exception as error:
                errors.append(error)
            return Box(object())

        return named(run, callback.__name__)

    result = None
    try:
        result = call(*map(finishing, callbacks))
    except Exception:
        if not errors:
            raise
    if errors:
        raise errors.pop()
    return result


def trace_apart(fn: Callable[..., Any], arrays: Sequence[Any]) -> tuple[Any, Any]:
    """Trace `fn`, which gives arrays and a leafless rest, to a jaxpr and the rest."""
    closed, (_, rest) = call_with_callbacks(
        lambda fn: jax.make_jaxpr(fn, return_shape=True)(*arrays), [fn]
    )
    return closed, rest
