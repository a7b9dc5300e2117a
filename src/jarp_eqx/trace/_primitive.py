"""The primitive for a checkpoint in a program. It uses JAX's less stable interfaces.

It takes the arrays of a checkpoint, with the `batch` axes of its `action` in front:

- With a `Mark` it returns its operands. `_evaluator.py` finds the mark in the jaxpr,
  and runs the work of a tool in its place.
- With a `HostCall` it calls the host. For `inject`, it returns whether each
  element is replaced, and the replacements.

JAX's own callbacks cannot do the second job: `jax.debug.callback` runs twice under
remat, and `vmap` refuses an ordered `io_callback`.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.core
import numpy as np
from jax.extend.core import Effect, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array

from jarp_eqx.trace._contexts import Params, checkpoint_mode
from jarp_eqx.trace._errors import out_of_reach
from jarp_eqx.trace._host import HostCall, next_replacement, record, report_at_once
from jarp_eqx.trace._jax_internals import (
    checkpoint_effects,
    hoisting_from,
    is_hoisting,
    is_in_backward_pass,
    is_splitting_while_loop,
    transforms_values,
)
from jarp_eqx.trace._values import Mark

ORDERED_EFFECT, NO_BATCHED_PREDICATE = checkpoint_effects()

_Action = Mark | HostCall


def _is_for_transform(action: _Action) -> bool:
    return isinstance(action, Mark) and action.request.tool != "inject"


def _refuse_backward_pass(action: _Action) -> None:
    is_for_open_block = isinstance(action, HostCall) or (
        action.request.tool == "inject"
        and action.request in checkpoint_mode.value.requests
    )
    if is_for_open_block and is_in_backward_pass():
        raise RuntimeError(
            f"Checkpoint {action.info.key!r} runs in the backward pass of a custom "
            "derivative, as when diffrax repeats a solve. A block cannot tell which "
            "encounter of the forward pass that repeats. Use the block on the function "
            "without its gradient. To differentiate with another value, pass that "
            "value to the function."
        )


def _refuse_split_loop(action: _Action) -> None:
    if not is_splitting_while_loop():
        return
    if isinstance(action, Mark):
        raise out_of_reach(action.request.tool, action.info.key, "while")
    raise RuntimeError(
        f"Checkpoint {action.info.key!r} is inside a `while_loop` that JAX may run "
        "twice, or too seldom, as it does under linearize, and under grad of "
        "jax.checkpoint or of a scan. Use a scan in place of the `while_loop`, or look "
        "at the function without differentiating it."
    )


def _refuse_hoisting_from(construct: str, action: _Action) -> None:
    if hoisting_from() == construct:
        raise RuntimeError(
            f"Checkpoint {action.info.key!r} is the same at each step of a scan and is "
            f"inside {construct}, so under differentiation JAX would run it only once. "
            f"Move it out of the scan or of {construct}, or use JAX 0.12.2 or later."
        )


class _CheckpointPrimitive(Primitive):
    """Refuses to be bound where JAX would run a checkpoint too often or too seldom.

    The checks are in `bind_with_trace`, since JAX calls no rule in some such places.
    """

    multiple_results = True

    def bind_with_trace(
        self,
        trace: jax.core.Trace,
        args: Sequence[Array],
        avals: Sequence[jax.core.AbstractValue],
        params: Params,
        /,
    ) -> Sequence[Array]:
        action: _Action = params["action"]
        _refuse_split_loop(action)
        _refuse_backward_pass(action)
        if not transforms_values(trace):
            # Inside a custom derivative, JAX hoists without `_partial_eval_rule`.
            _refuse_hoisting_from("a custom derivative", action)
        return super().bind_with_trace(trace, args, avals, params)


checkpoint_p = _CheckpointPrimitive("jarp_checkpoint")


@checkpoint_p.def_effectful_abstract_eval
def _types_and_effects(
    *avals: jax.core.ShapedArray, action: _Action
) -> tuple[Sequence[jax.core.ShapedArray], set[Effect]]:
    # With an effect, JAX neither drops a mark as dead code nor repeats it in remat.
    if isinstance(action, Mark):
        return avals, {NO_BATCHED_PREDICATE}
    is_replaced = jax.core.ShapedArray(action.batch, np.dtype(bool))
    results = [is_replaced, *avals] if action.tool == "inject" else []
    return results, {ORDERED_EFFECT, NO_BATCHED_PREDICATE}


def _refuse_missed_mark(mark: Mark) -> None:
    """Raise if a transform's mark runs, which means that the evaluator missed it.

    `inject` does leave marks in the program, where it has no value for them.
    """
    if _is_for_transform(mark):
        raise out_of_reach(mark.request.tool, mark.info.key, None)


def _run_on_host(call: HostCall, *arrays: np.ndarray) -> list[np.ndarray]:
    if call.tool == "collect":
        for index in np.ndindex(call.batch):
            record(call, [array[index] for array in arrays])
        return []
    replaced = np.zeros(call.batch, bool)
    results = [np.zeros(array.shape, array.dtype) for array in arrays]
    for index in np.ndindex(call.batch):
        if (replacement := next_replacement(call)) is not None:
            replaced[index] = True
            for result, value in zip(results, replacement, strict=True):
                result[index] = value
    return [replaced, *results]


@checkpoint_p.def_impl
def _run_eagerly(*arrays: Array, action: _Action) -> Sequence[Array | np.ndarray]:
    if isinstance(action, Mark):
        _refuse_missed_mark(action)
        return arrays
    jax.effects_barrier()  # compiled checkpoints that came first must record first
    results = _run_on_host(action, *map(np.asarray, arrays))
    report_at_once(action.slot)
    return results


def _lowering_rule(
    ctx: mlir.LoweringRuleContext, *operands: mlir.Value, action: _Action
) -> Sequence[mlir.Value | Sequence[mlir.Value]]:
    if isinstance(action, Mark):
        _refuse_missed_mark(action)
        return operands
    results, token, _ = mlir.emit_python_callback(
        ctx,
        lambda *arrays: tuple(_run_on_host(action, *arrays)),
        ctx.tokens_in.get(ORDERED_EFFECT),
        list(operands),
        ctx.avals_in,  # pyright: ignore[reportArgumentType]
        ctx.avals_out,
        has_side_effect=True,
        returns_token=True,
    )
    tokens = mlir.TokenSet({ORDERED_EFFECT: token})
    ctx.set_tokens_out(ctx.tokens_in.update_tokens(tokens))
    return results


def _refuse_derivative(action: _Action) -> None:
    """A derivative is built before the edit is in place, and so would leave it out."""
    if isinstance(action, Mark) and action.request.tool in ("patch", "grad"):
        raise RuntimeError(
            f"{action.request.tool} cannot act on checkpoint {action.info.key!r}, "
            "since the function differentiates through it. Put patch inside the "
            "differentiation, as in jax.grad(trace.patch(f, edits)) or "
            "trace.grad(trace.patch(f, edits)). For a gradient at the checkpoint, let "
            "the edit add an array, and differentiate with respect to that."
        )


def _jvp_rule(
    primals: Sequence[Array], _: object, *, action: _Action
) -> tuple[Sequence[Array], list[ad.Zero]]:
    _refuse_derivative(action)
    results = checkpoint_p.bind(*primals, action=action)
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


def _transpose_rule(_: object, *arrays: object, action: _Action) -> list[None]:
    # A solver transposes its linear operator. That does not count as an encounter.
    _refuse_derivative(action)
    return [None] * len(arrays)


class _Vmap(Protocol):
    """What a batching rule is told about its `vmap`. JAX does not export the class."""

    size: int
    explicit_mesh_axis: tuple[str, ...] | None


def _batching_rule(
    axis: _Vmap, arrays: Sequence[Array], dims: Sequence[int | None], *, action: _Action
) -> tuple[Sequence[Array], Sequence[int | None]]:
    # For a transform every `vmap` adds an axis, so that shapes do not depend on what
    # happens to be batched. A block meets a value once if it is not batched, as a
    # primal value is under `jacfwd`.
    if not _is_for_transform(action) and all(dim is None for dim in dims):
        results = checkpoint_p.bind(*arrays, action=action)
        return results, [None] * len(results)
    arrays = [
        batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for array, dim in zip(arrays, dims, strict=True)
    ]
    action = action._replace(batch=(axis.size, *action.batch))
    results = checkpoint_p.bind(*arrays, action=action)
    return results, [0] * len(results)


_PartialEvaluation = Any  # JAX does not export the class of that trace


def _partial_eval_rule(
    trace: _PartialEvaluation, *arrays: Array, action: _Action
) -> Sequence[Array]:
    """Stop JAX from running a checkpoint once, before a `scan`, and not at each step.

    JAX hoists what partial evaluation finds to be known, so we make it unknown.
    """
    if is_hoisting():
        tracers = list(map(trace.to_jaxpr_tracer, arrays))
        if all(tracer.is_known() for tracer in tracers):
            # JAX drops the unknown half of a `cond` if all its results are known.
            _refuse_hoisting_from("a `cond`", action)
        arrays = tuple(map(trace.instantiate_const, tracers))
    return trace.default_process_primitive(checkpoint_p, arrays, {"action": action})


def _remat_rule(
    _: object,
    is_unknown: Sequence[bool],
    is_staged: Sequence[bool],
    equation: JaxprEqn,
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Put the equation in one pass of remat, as JAX does for any that has an effect.

    Returns:
        The equation for the forward pass and the one for the backward pass, whether
            each result is unknown and whether it is staged, and the operands to save.
    """
    action: _Action = equation.params["action"]
    _refuse_split_loop(action)
    flags = [any(is_unknown)] * len(equation.outvars)
    if any(is_unknown):
        pairs = zip(equation.invars, is_staged, strict=True)
        saved = [x for x, staged in pairs if isinstance(x, Var) and not staged]
        return None, equation, flags, flags, saved
    _refuse_hoisting_from("jax.checkpoint", action)
    return equation, None, flags, flags, []


mlir.register_lowering(checkpoint_p, _lowering_rule)
ad.primitive_jvps[checkpoint_p] = _jvp_rule
ad.primitive_transposes[checkpoint_p] = _transpose_rule
batching.fancy_primitive_batchers[checkpoint_p] = _batching_rule
partial_eval.custom_partial_eval_rules[checkpoint_p] = _partial_eval_rule
partial_eval.partial_eval_jaxpr_custom_rules[checkpoint_p] = _remat_rule
