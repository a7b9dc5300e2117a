"""The primitive that calls the host at a checkpoint. It uses less stable parts of JAX.

JAX's own callbacks record twice under remat, or cannot be batched in order. This one
takes the arrays of a checkpoint, with the `batch` axes in front. If the call `answers`,
it returns whether each element is replaced, and the replacements.
"""

from collections.abc import Sequence

import jax
import jax.core
import numpy as np
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jarp_eqx.trace._host import HostCall, settle, visit
from jarp_eqx.trace._rules_primitive import (
    NO_BATCHED_BRANCH,
    ORDERED,
    Axis,
    batch_in_front,
    keep_in_loops,
    zero_tangents,
)

checkpoint_p = Primitive("jarp_checkpoint")
checkpoint_p.multiple_results = True


def _run(
    *arrays: np.ndarray, call: HostCall, batch: tuple[int, ...]
) -> list[np.ndarray]:
    replaced = np.zeros(batch, bool)
    results = [np.zeros(array.shape, array.dtype) for array in arrays if call.answers]
    for index in np.ndindex(batch):
        replacement = visit(call, [array[index] for array in arrays])
        if replacement is not None:
            replaced[index] = True
            for result, value in zip(results, replacement, strict=True):
                result[index] = value
    return [replaced, *results] if call.answers else []


@checkpoint_p.def_impl
def _run_eagerly(
    *arrays: Array, call: HostCall, batch: tuple[int, ...]
) -> list[np.ndarray]:
    jax.effects_barrier()  # compiled checkpoints that came first must record first
    results = _run(*map(np.asarray, arrays), call=call, batch=batch)
    settle(call.slot)
    return results


@checkpoint_p.def_effectful_abstract_eval
def _abstract(
    *avals: jax.core.ShapedArray, call: HostCall, batch: tuple[int, ...]
) -> tuple[list[jax.core.ShapedArray], set[Effect]]:
    results = [jax.core.ShapedArray(batch, np.dtype(bool)), *avals]
    # JAX miscounts a batched `while_loop` whose condition has an ordered effect.
    effects = {ORDERED, NO_BATCHED_BRANCH} if call.in_condition else {ORDERED}
    return results if call.answers else [], effects


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.Value,
    call: HostCall,
    batch: tuple[int, ...],
) -> Sequence[mlir.Value | Sequence[mlir.Value]]:
    results, token, _ = mlir.emit_python_callback(
        ctx,
        lambda *arrays: tuple(_run(*arrays, call=call, batch=batch)),
        ctx.tokens_in.get(ORDERED),
        list(operands),
        ctx.avals_in,  # pyright: ignore[reportArgumentType]
        ctx.avals_out,
        has_side_effect=True,
        returns_token=True,
    )
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED: token})))
    return results


def _batch(
    axis: Axis,
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    *,
    call: HostCall,
    batch: tuple[int, ...],
) -> tuple[Sequence[Array], Sequence[int | None]]:
    if all(dim is None for dim in dims):  # as a primal value is under `jacfwd`
        results = checkpoint_p.bind(*arrays, call=call, batch=batch)
        return results, [None] * len(results)
    arrays = batch_in_front(axis, arrays, dims)
    results = checkpoint_p.bind(*arrays, call=call, batch=(axis.size, *batch))
    return results, [0] * len(results)


mlir.register_lowering(checkpoint_p, _lower)
ad.primitive_jvps[checkpoint_p] = lambda primals, _, **params: zero_tangents(
    checkpoint_p.bind(*primals, **params)
)
# A solver transposes its linear operator; the transpose is no run of the checkpoint.
ad.primitive_transposes[checkpoint_p] = lambda _, *arrays, **__: [None] * len(arrays)
batching.fancy_primitive_batchers[checkpoint_p] = _batch
keep_in_loops(checkpoint_p, lambda params: params["call"].site)
