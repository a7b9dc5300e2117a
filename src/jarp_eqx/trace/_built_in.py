"""`inject` inside a traced function, which builds its values into the program."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.core
import jax.extend.core
import jax.numpy as jnp
import numpy as np

from jarp_eqx._tracing import checkpoint_mode, equations
from jarp_eqx.trace._checkpoint_primitive import checkpoint_p
from jarp_eqx.trace._injector import Injector, uncountable
from jarp_eqx.trace._interpreter import Interpreter, interpreting


def _is_marker(primitive: Any, params: dict[str, Any]) -> bool:
    return primitive is checkpoint_p and params["slot"] is None


def _answer(injector: Injector, results: Sequence[Any], params: Any) -> list[Any]:
    results = list(results)
    for index in np.ndindex(params["batch"]):
        values = injector.next_for(params["site"])
        for i, value in enumerate([] if values is None else [True, *values]):
            results[i] = jnp.asarray(results[i]).at[index].set(value)
    return results


def _evaluate(jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    inner, consts = getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())
    return jax.core.eval_jaxpr(inner, consts, *operands)


def _unroll(primitive: Any, operands: Sequence[Any], params: Any) -> list[Any]:
    body = params["jaxpr"]
    outer, _ = primitive.abstract_eval(*map(jax.typeof, operands), **params)
    # What is scanned over, or stacked, has one more axis outside the body than in it.
    num_carry = sum(
        a.ndim == b.ndim for a, b in zip(outer, body.out_avals, strict=True)
    )
    pairs = zip(operands, body.in_avals, strict=True)
    num_fixed = sum(jax.typeof(x).ndim == aval.ndim for x, aval in pairs)
    consts = operands[: num_fixed - num_carry]
    carry, xs = operands[num_fixed - num_carry : num_fixed], operands[num_fixed:]
    ys: list[Any] = [None] * params["length"]
    for i in range(len(ys))[:: -1 if params["reverse"] else 1]:
        results = _evaluate(body, [*consts, *carry, *(x[i] for x in xs)])
        carry, ys[i] = results[:num_carry], results[num_carry:]
    return [*carry, *map(jnp.stack, zip(*ys, strict=True))]


@contextlib.contextmanager
def building_in(injector: Injector) -> Iterator[None]:
    def handle(trace: Interpreter, primitive: Any, operands: Any, params: Any) -> Any:
        if _is_marker(primitive, params):
            with jax.extend.core.set_current_trace(trace.parent_trace):
                if outer.builds_in:
                    results = trace.forward(primitive, operands, params)
                else:
                    nothing = np.zeros(params["batch"], bool)
                    results = [nothing, *map(jnp.zeros_like, operands)]
                return _answer(injector, results, params)
        sites = [
            equation.params["site"]
            for jaxpr in jax.extend.core.jaxprs_in_params(params)
            for equation in equations(jaxpr)
            if _is_marker(equation.primitive, equation.params)
        ]
        # JAX traced these programs once for all their runs, so each run is written out.
        wanted = [site for site in sites if injector.has_more(site)]
        with jax.extend.core.set_current_trace(trace):
            if sites and primitive.name in ("jit", "remat2", "checkpoint"):
                return _evaluate(params["jaxpr"], operands)
            if wanted and primitive.name == "scan" and params["length"]:
                return _unroll(primitive, operands, params)
        if wanted and primitive.name != "scan":
            raise uncountable(wanted[0].key, primitive.name)
        return trace.forward(primitive, operands, params)

    outer = checkpoint_mode.value
    with (
        checkpoint_mode(outer._replace(builds_in=True)),
        interpreting(handle, injector.hiding),
    ):
        yield
