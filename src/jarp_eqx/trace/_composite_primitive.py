"""The primitive behind `composite`. It uses JAX's less stable interfaces.

`jax.lax.composite` has no derivative or batching rule, so we use it only to lower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import Array, PyTree

from jarp_eqx._partition._metadata import Box
from jarp_eqx._partition._skeleton import split
from jarp_eqx._transforms._program import own_copies
from jarp_eqx._transforms._tracer_text import refuse_tracer_text
from jarp_eqx.trace._jax_internals import transforms_values


def _evaluate(*operands: Array, body: core.Jaxpr, **_: object) -> Sequence[Array]:
    return core.jaxpr_as_fun(body)(*operands)


class _Composite(core.Primitive):
    """Stays one equation under `jit`, and is inlined under `grad` or `vmap`.

    So it needs no rules for those. JAX transposes only what it has split by partial
    evaluation, which inlines it too.
    """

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


mlir.register_lowering(composite_p, mlir.lower_fun(_lower, multiple_results=True))


def _with_tracers_as_operands(
    program: core.Jaxpr, arrays: Sequence[Array]
) -> tuple[core.Jaxpr, list[Array]]:
    """Make the tracers that a program closes over its last operands.

    A tracer inside a parameter of an equation would be hidden from its transform.
    """
    consts = list(program.consts)
    tracers = {i: x for i, x in enumerate(consts) if isinstance(x, jax.core.Tracer)}
    if not tracers:
        return program, list(arrays)

    def run(arrays: Sequence[Array], tracers: dict[int, Array]) -> list[Array]:
        filled = [tracers.get(i, x) for i, x in enumerate(consts)]
        return jax.core.eval_jaxpr(program.jaxpr, filled, *arrays)

    return jax.make_jaxpr(run)(arrays, tracers), [*arrays, *tracers.values()]


def bind(
    fn: Callable[..., PyTree],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    name: str,
    version: int,
    attributes: dict[str, object],
) -> PyTree:
    """Call `fn` on mixed trees, as one operation on their arrays."""
    arrays, arguments = split((args, kwargs))
    arrays, result_skeletons = own_copies(arrays), []

    def body(*arrays: Array) -> list[Array]:
        args, kwargs = arguments.fill(arrays)
        results, skeleton = split(fn(*args, **kwargs))
        refuse_tracer_text(skeleton.metadata, skeleton.treedef)
        result_skeletons.append(skeleton)
        return results

    program: Any = jax.make_jaxpr(body)(*arrays)  # a class of its own in JAX 0.10
    if program.effects:  # a compiler that replaced the operation would drop them
        results = _evaluate(*arrays, body=program)
    else:
        program, operands = _with_tracers_as_operands(program, arrays)
        results = composite_p.bind(
            *operands,
            body=program,
            name=name,
            version=version,
            attributes=Box(tuple(attributes.items())),  # parameters must be hashable
        )
    return result_skeletons.pop().fill(results)
