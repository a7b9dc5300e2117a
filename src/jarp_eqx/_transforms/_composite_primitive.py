"""The primitive behind `composite`. It uses JAX's less stable interfaces.

`jax.lax.composite` has no derivative or batching rule, so we use it only to lower.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.core
from jax.extend import core
from jax.interpreters import ad, mlir
from jaxtyping import Array

from jarp_eqx._core._metadata import Box
from jarp_eqx._internals import jit_is_disabled, transforms_values
from jarp_eqx._transforms._errors import trace_apart

_T = TypeVar("_T")


def _evaluate(*operands: Array, body: core.Jaxpr, **_: object) -> Sequence[Array]:
    return core.jaxpr_as_fun(body)(*operands)


class _Composite(core.Primitive):
    """Stays one equation while it is staged, and dissolves under other transforms."""

    multiple_results = True

    def bind_with_trace(
        self,
        trace: jax.core.Trace,
        args: Sequence[Array],
        avals: Sequence[jax.core.AbstractValue],
        params: dict[str, Any],
        /,
    ) -> Sequence[Array]:
        if not transforms_values(trace):
            return super().bind_with_trace(trace, args, avals, params)
        # Any other transform gets the body, so that it acts just as on the function.
        with core.set_current_trace(trace):
            return _evaluate(*args, **params)


composite_p = _Composite("jarp_composite")
composite_p.def_impl(_evaluate)
composite_p.def_abstract_eval(lambda *_, body, **__: body.out_avals)


def _lower(
    *operands: Array, body: core.Jaxpr, name: str, version: int, attributes: Box
) -> Sequence[Array]:
    def decomposition(*operands: Array, **_: object) -> Sequence[Array]:
        return _evaluate(*operands, body=body)

    marked = jax.lax.composite(decomposition, name, version)
    return marked(*operands, **dict(attributes.value))


def _transpose(
    cotangents: Sequence[Array], *operands: Any, body: core.Jaxpr, **_: object
) -> list[Array | None]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def linear_part(values: dict[int, Array]) -> list[Array]:
        inputs: list[Any] = [values.get(i, x) for i, x in enumerate(operands)]
        return list(_evaluate(*inputs, body=body))

    transpose = jax.linear_transpose(linear_part, linear)
    (results,) = transpose(list(map(ad.instantiate_zeros, cotangents)))
    return [results.get(i) for i in range(len(operands))]


mlir.register_lowering(composite_p, mlir.lower_fun(_lower, multiple_results=True))
ad.primitive_transposes[composite_p] = _transpose


def bind(
    fn: Callable[..., tuple[list[Array], _T]],
    arrays: Sequence[Array],
    name: str,
    version: int,
    attributes: dict[str, object],
) -> tuple[Sequence[Array], _T]:
    """Call `fn`, which returns its arrays and a leafless rest, as one operation."""
    if jit_is_disabled():
        return fn(*arrays)
    traced, rest = trace_apart(fn, arrays)
    if traced.effects:  # a compiler that replaced the operation would drop them
        return _evaluate(*arrays, body=traced), rest
    consts = list(traced.consts)
    captured = {i: x for i, x in enumerate(consts) if isinstance(x, jax.core.Tracer)}

    def with_captured(arrays: Sequence[Array], values: dict[int, Array]) -> list[Array]:
        filled = [values.get(i, x) for i, x in enumerate(consts)]
        return jax.core.eval_jaxpr(traced.jaxpr, filled, *arrays)

    body = jax.make_jaxpr(with_captured)(arrays, captured) if captured else traced
    results = composite_p.bind(
        *arrays,
        *captured.values(),
        body=body,
        name=name,
        version=version,
        attributes=Box(tuple(attributes.items())),
    )
    return results, rest
