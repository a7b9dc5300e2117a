"""The primitive behind `checkpoint`. It uses JAX's less stable interfaces.

JAX's own callbacks record twice under remat, or cannot be batched in order. This one
takes the arrays of a checkpoint, with the `batch` axes in front. If it `answers`, it
returns whether each element is replaced, and the replacements.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jarp_eqx.trace._host import settle, visit
from jarp_eqx.trace._site import Site

checkpoint_p = core.Primitive("jarp_checkpoint")
checkpoint_p.multiple_results = True

# JAX's effect for ordered printing is the one that it allows in every transform.
with jax.core.eval_context():
    (_ORDERED,) = jax.make_jaxpr(
        lambda: jax.debug.callback(lambda: None, ordered=True)
    )().effects


def _run(
    *arrays: Any, site: Site, slot: int | None, answers: bool, batch: tuple[int, ...]
) -> list[Any]:
    replaced = np.zeros(batch, bool)
    results = [np.zeros(array.shape, array.dtype) for array in arrays if answers]
    for index in np.ndindex(batch) if slot is not None else ():
        replacement = visit(slot, site, [array[index] for array in arrays])
        if replacement is not None and answers:
            replaced[index] = True
            for result, value in zip(results, replacement, strict=True):
                result[index] = value
    return [replaced, *results] if answers else []


@checkpoint_p.def_impl
def _run_eagerly(*arrays: Any, slot: int | None, **params: Any) -> list[Any]:
    jax.effects_barrier()  # compiled checkpoints that came first must record first
    results = _run(*map(np.asarray, arrays), slot=slot, **params)
    settle(slot)
    return results


@checkpoint_p.def_effectful_abstract_eval
def _abstract(
    *avals: Any, site: Site, slot: int | None, answers: bool, batch: tuple[int, ...]
) -> Any:
    results = [jax.core.ShapedArray(batch, np.dtype(bool)), *avals]
    return results if answers else [], {_ORDERED}


def _lower(ctx: Any, *operands: Any, **params: Any) -> Any:
    if params["slot"] is None:  # a mark for an `inject` in a trace, which left it alone
        ctx.set_tokens_out(ctx.tokens_in)
        return [mlir.ir_constant(np.zeros(params["batch"], bool)), *operands]
    results, token, _ = mlir.emit_python_callback(
        ctx,
        lambda *arrays: tuple(_run(*arrays, **params)),
        ctx.tokens_in.get(_ORDERED),
        list(operands),
        ctx.avals_in,
        ctx.avals_out,
        has_side_effect=True,
        returns_token=True,
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({_ORDERED: token})))
    return results


def _jvp(primals: Sequence[Any], _: Any, **params: Any) -> Any:
    results = checkpoint_p.bind(*primals, **params)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _batch(
    axis: Any, arrays: Any, dims: Any, *, batch: tuple[int, ...], **params: Any
) -> Any:
    if all(dim is None for dim in dims):  # as a primal value is under `jacfwd`
        results = checkpoint_p.bind(*arrays, batch=batch, **params)
        return results, [None] * len(results)
    pairs = zip(arrays, dims, strict=True)
    arrays = [batching.bdim_at_front(array, dim, axis.size) for array, dim in pairs]
    results = checkpoint_p.bind(*arrays, batch=(axis.size, *batch), **params)
    return results, [0] * len(results)


mlir.register_lowering(checkpoint_p, _lower)
ad.primitive_jvps[checkpoint_p] = _jvp
# A solver transposes its linear operator; the transpose is no run of the checkpoint.
ad.primitive_transposes[checkpoint_p] = lambda _, *arrays, **__: [None] * len(arrays)
batching.fancy_primitive_batchers[checkpoint_p] = _batch
