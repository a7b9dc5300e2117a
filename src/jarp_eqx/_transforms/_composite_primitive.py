"""The primitive behind `composite`. It uses JAX's less stable interfaces.

`jax.lax.composite` has no derivative or batching rule, so we use it only to lower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import ad, mlir

from jarp_eqx._tracing import jit_is_disabled, trace_kind
from jarp_eqx._transforms._failed_trace import trace_apart
from jarp_eqx.tree._metadata import Box


def _evaluate(*operands: Any, body: Any, **_: Any) -> Sequence[Any]:
    return core.jaxpr_as_fun(body)(*operands)


class _Composite(core.Primitive):
    multiple_results = True

    def bind_with_trace(self, trace: Any, args: Any, avals: Any, params: Any, /) -> Any:
        if trace_kind(trace) in ("DynamicJaxprTrace", "EvalTrace", "Interpreter"):
            return super().bind_with_trace(trace, args, avals, params)
        # Any other transform gets the body, so that it acts just as on the function.
        with core.set_current_trace(trace):
            return _evaluate(*args, **params)


composite_p = _Composite("jarp_composite")
composite_p.def_impl(_evaluate)
composite_p.def_abstract_eval(lambda *_, body, **__: body.out_avals)


def _lower(*operands: Any, body: Any, name: str, version: int, attributes: Box) -> Any:
    def decomposition(*operands: Any, **_: Any) -> Sequence[Any]:
        return _evaluate(*operands, body=body)

    marked = jax.lax.composite(decomposition, name, version)
    return marked(*operands, **dict(attributes.value))


def _transpose(cotangents: Any, *operands: Any, body: Any, **_: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}

    def linear_part(values: dict[int, Any]) -> list[Any]:
        inputs = (values.get(i, x) for i, x in enumerate(operands))
        return list(_evaluate(*inputs, body=body))

    transpose = jax.linear_transpose(linear_part, linear)
    (results,) = transpose(list(map(ad.instantiate_zeros, cotangents)))
    return [results.get(i) for i in range(len(operands))]


mlir.register_lowering(composite_p, mlir.lower_fun(_lower, multiple_results=True))
ad.primitive_transposes[composite_p] = _transpose


def bind(
    fn: Callable[..., tuple[list[Any], Any]],
    arrays: Sequence[Any],
    name: str,
    version: int,
    attributes: dict[str, Any],
) -> tuple[Sequence[Any], Any]:
    """Call `fn`, which returns its arrays and a leafless rest, as one operation."""
    if jit_is_disabled():
        return fn(*arrays)
    traced, rest = trace_apart(fn, arrays)
    if traced.effects:  # a compiler that replaced the operation would drop them
        return _evaluate(*arrays, body=traced), rest
    consts = list(traced.consts)
    captured = {i: x for i, x in enumerate(consts) if isinstance(x, jax.core.Tracer)}

    def with_captured(arrays: Sequence[Any], values: dict[int, Any]) -> Any:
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
