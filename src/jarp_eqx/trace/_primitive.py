"""A checkpoint in a program. This uses JAX's less stable interfaces."""

import itertools
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import jax
import jax.core
import numpy as np
from jax.experimental import io_callback
from jax.extend.core import Effect, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, mlir, partial_eval
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import NUMBERS, abstract, from_numpy
from jarp_eqx._core._contexts import Params, Request, checkpoint_mode
from jarp_eqx._core._partition import partition_with
from jarp_eqx._internals import is_tracing, staged_for
from jarp_eqx.trace._checkpoint import (
    CheckpointInfo,
    Mark,
    out_of_reach,
    replace_if,
    unwrap_key,
    wrap_key,
)
from jarp_eqx.trace._host import (
    HostCall,
    Injector,
    handle_encounter,
    injectors,
    report_at_once,
)


def _effect_of(call: Callable[[], object]) -> Effect:
    with jax.core.eval_context():
        (effect,) = jax.make_jaxpr(call)().effects
    return effect


# JAX's effects for printing are the ones that it allows in every transform.
ORDERED_EFFECT = _effect_of(lambda: jax.debug.callback(lambda: None, ordered=True))
UNORDERED_EFFECT = _effect_of(lambda: jax.debug.callback(lambda: None))
_IO = _effect_of(lambda: io_callback(lambda: None, None))


class _NoBatchedBranch(type(UNORDERED_EFFECT)):
    """An effect that makes `vmap` refuse to run code for elements that skip it.

    `vmap` turns a `cond` into both its branches, and leaves no sign that it did. It
    refuses if a branch has the IO effect, but remat refuses that one too. The first
    test is by equality and the second by type, so this passes for IO only in `vmap`.
    """

    def __eq__(self, other: object) -> bool:
        return other is self or other is _IO

    def __hash__(self) -> int:
        return hash(_IO)


NO_BATCHED_BRANCH = _NoBatchedBranch()


class Axis(Protocol):
    """What a batching rule is told about its `vmap`. JAX does not export the class."""

    size: int
    explicit_mesh_axis: tuple[str, ...] | None


def batch_in_front(
    axis: Axis, arrays: Sequence[Array], dims: Sequence[int | None]
) -> list[Array]:
    return [
        batching.bdim_at_front(array, dim, axis.size, axis.explicit_mesh_axis)
        for array, dim in zip(arrays, dims, strict=True)
    ]


def zero_tangents(results: Sequence[Array]) -> tuple[Sequence[Array], list[ad.Zero]]:
    return results, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results]


_PartialEvaluation = Any  # JAX does not export the class of that trace

# Where a derivative of `scan` moves the work that is the same at each step out of it.
_HOISTERS = {"_scan_known_hoisting", "_scan_partial_eval_custom"}


def _hoisting() -> list[str]:
    """The functions that JAX has entered since it began to hoist, if it has."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
    return list(itertools.dropwhile(lambda name: name not in _HOISTERS, names[::-1]))


def keep_in_loops(
    primitive: Primitive, site_of: Callable[[Params], CheckpointInfo]
) -> None:
    """Stop JAX from running a checkpoint once, before a `scan`, and not at each step.

    JAX hoists what partial evaluation finds to be known, effects or not. It also
    linearizes with partial evaluation, and only the caller tells the two apart.
    """

    def rule(
        trace: _PartialEvaluation, *arrays: Array, **params: object
    ) -> Sequence[Array]:
        if _hoisting():
            arrays = tuple(
                map(trace.instantiate_const, map(trace.to_jaxpr_tracer, arrays))
            )
        return trace.default_process_primitive(primitive, arrays, params)

    def rule_in_remat(
        _: object, unknown: Sequence[bool], staged: Sequence[bool], equation: JaxprEqn
    ) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
        flags = [any(unknown)] * len(equation.outvars)
        if any(unknown):
            pairs = zip(equation.invars, staged, strict=True)
            saved = [x for x, has in pairs if isinstance(x, Var) and not has]
            return None, equation, flags, flags, saved
        if "remat_partial_eval" in _hoisting():  # which would drop it, if it stayed
            raise RuntimeError(
                f"Checkpoint {site_of(equation.params)} is the same at each step "
                "of a scan and is inside jax.checkpoint, so under differentiation JAX "
                "would run it only once. Move it out of the scan or of jax.checkpoint."
            )
        return equation, None, flags, flags, []

    partial_eval.custom_partial_eval_rules[primitive] = rule
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule_in_remat


checkpoint_p = Primitive("jarp_checkpoint")
checkpoint_p.multiple_results = True


def _run_on_host(
    *arrays: np.ndarray, call: HostCall, batch: tuple[int, ...]
) -> list[np.ndarray]:
    replaced = np.zeros(batch, bool)
    results = [np.zeros(array.shape, array.dtype) for array in arrays if call.answers]
    for index in np.ndindex(batch):
        replacement = handle_encounter(call, [array[index] for array in arrays])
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
    results = _run_on_host(*map(np.asarray, arrays), call=call, batch=batch)
    report_at_once(call.slot)
    return results


@checkpoint_p.def_effectful_abstract_eval
def _abstract(
    *avals: jax.core.ShapedArray, call: HostCall, batch: tuple[int, ...]
) -> tuple[list[jax.core.ShapedArray], set[Effect]]:
    results = [jax.core.ShapedArray(batch, np.dtype(bool)), *avals]
    # JAX miscounts a batched `while_loop` whose condition has an ordered effect.
    effects = (
        {ORDERED_EFFECT, NO_BATCHED_BRANCH} if call.in_condition else {ORDERED_EFFECT}
    )
    return results if call.answers else [], effects


def _lower(
    ctx: mlir.LoweringRuleContext,
    *operands: mlir.Value,
    call: HostCall,
    batch: tuple[int, ...],
) -> Sequence[mlir.Value | Sequence[mlir.Value]]:
    results, token, _ = mlir.emit_python_callback(
        ctx,
        lambda *arrays: tuple(_run_on_host(*arrays, call=call, batch=batch)),
        ctx.tokens_in.get(ORDERED_EFFECT),
        list(operands),
        ctx.avals_in,  # pyright: ignore[reportArgumentType]
        ctx.avals_out,
        has_side_effect=True,
        returns_token=True,
    )
    ctx.set_tokens_out(
        ctx.tokens_in.update_tokens(mlir.TokenSet({ORDERED_EFFECT: token}))
    )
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
keep_in_loops(checkpoint_p, lambda params: params["call"].info)


mark_p = Primitive("jarp_mark")
mark_p.multiple_results = True


def _is_transform(mark: Mark) -> bool:
    return mark.request.tool in ("capture", "patch", "grad")


@mark_p.def_effectful_abstract_eval
def _abstract_mark(
    *avals: jax.core.ShapedArray, mark: Mark
) -> tuple[Sequence[jax.core.ShapedArray], set[Effect]]:
    # With an effect, JAX neither drops a mark as dead code nor repeats it in remat.
    return avals, {NO_BATCHED_BRANCH if _is_transform(mark) else UNORDERED_EFFECT}


@mark_p.def_impl
def _run_unvisited_mark(*arrays: Array, mark: Mark) -> Sequence[Array]:
    """`inject` leaves the marks that it has no value for. Any other was missed."""
    if _is_transform(mark):
        raise out_of_reach(mark, "fold")
    return arrays


def _refuse_derivative(mark: Mark) -> None:
    """A derivative is built before the edit is in place, and so would leave it out."""
    if (tool := mark.request.tool) in ("patch", "grad"):
        raise RuntimeError(
            f"{tool} cannot act on checkpoint {mark.info.key!r}, since the function "
            "differentiates through it. Put patch inside the differentiation, as in "
            "jax.grad(trace.patch(f, edits)) or trace.grad(trace.patch(f, edits)). For "
            "a gradient at the checkpoint, let the edit add an array, and "
            "differentiate with respect to that."
        )


def _jvp(
    primals: Sequence[Array], _: object, *, mark: Mark
) -> tuple[Sequence[Array], list[ad.Zero]]:
    _refuse_derivative(mark)
    return zero_tangents(mark_p.bind(*primals, mark=mark))


def _transpose(_: object, *arrays: object, mark: Mark) -> list[None]:
    _refuse_derivative(mark)
    return [None] * len(arrays)


def _batch_mark(
    axis: Axis, arrays: Sequence[Array], dims: Sequence[int | None], *, mark: Mark
) -> tuple[Sequence[Array], Sequence[int | None]]:
    # For a transform every `vmap` adds an axis, so that shapes do not depend on what
    # happens to be batched. `inject` counts encounters as the host does.
    if not _is_transform(mark) and all(dim is None for dim in dims):
        return mark_p.bind(*arrays, mark=mark), dims
    mark = mark._replace(batch=(axis.size, *mark.batch))
    return mark_p.bind(*batch_in_front(axis, arrays, dims), mark=mark), [0] * len(dims)


mlir.register_lowering(
    mark_p, mlir.lower_fun(_run_unvisited_mark, multiple_results=True)
)
ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose
batching.fancy_primitive_batchers[mark_p] = _batch_mark
keep_in_loops(mark_p, lambda params: params["mark"].info)


def _take_apart(
    value: PyTree, key: Hashable, collection: Hashable, is_traced: bool
) -> tuple[CheckpointInfo, list[Array]]:
    arrays, static = partition_with(value, (lambda _: [True]) if is_traced else None)
    arrays = [from_numpy(array, f"checkpoint {key!r}") for array in arrays]
    types = [abstract(jax.typeof(array)) for array in arrays]
    return CheckpointInfo(key, collection, static, types), arrays


def _use_answer(
    info: CheckpointInfo, arrays: list[Array], answer: Sequence[Array]
) -> list[Array]:
    """Use the replacements of an `inject` block, if it says that it has them."""
    replaced, *replacements = answer
    if not isinstance(replaced, jax.core.Tracer) and not replaced:
        return arrays
    pairs = zip(replacements, map(unwrap_key, arrays), strict=True)
    chosen = [replace_if(replaced, new, old) for new, old in pairs]
    return list(map(wrap_key, chosen, info.types))


def _call_host(
    info: CheckpointInfo,
    arrays: list[Array],
    slot: int,
    *,
    answers: bool,
    records: bool,
) -> list[Array]:
    call = HostCall(info, slot, answers, records, staged_for() == "while_cond")
    answer = checkpoint_p.bind(*map(unwrap_key, arrays), call=call, batch=())
    return _use_answer(info, arrays, answer) if answers else arrays


def _with_injected_metadata(
    value: PyTree, key: Hashable, collection: Hashable, blocks: list[Injector]
) -> PyTree:
    """Replace the metadata, as only eager code can. The arrays follow as usual."""
    jax.effects_barrier()  # compiled checkpoints that came first go first
    for injector in blocks:
        if given := injector.peek(key, collection):
            return given.replace_metadata_of(value)
    return value


def _leave_marks(
    info: CheckpointInfo, requests: list[Request], arrays: list[Array]
) -> list[Array]:
    """Leave a mark for each tool: first those that replace, then those that read.

    The innermost `inject` comes last, so that it wins. The innermost `patch` comes
    first, since it is part of the function that an outer one edits.
    """

    def marks(*tools: str) -> list[Mark]:
        return [Mark(info, request) for request in requests if request.tool in tools]

    for mark in marks("inject"):
        if mark.request.hidden_in:
            raise out_of_reach(mark, mark.request.hidden_in)
        answer = mark_p.bind(np.False_, *map(unwrap_key, arrays), mark=mark)
        arrays = _use_answer(info, arrays, answer)
    for mark in marks("patch")[::-1] + marks("grad"):
        arrays = mark_p.bind(*arrays, mark=mark)
    for mark in marks("capture", "keys"):
        mark_p.bind(*arrays, mark=mark)
    return arrays


def bind_checkpoint(
    value: PyTree, key: Hashable, collection: Hashable, requests: list[Request]
) -> PyTree:
    """Run a checkpoint for the open blocks, and for the tools that asked for it."""
    slot, injects, _ = checkpoint_mode.value
    blocks = [
        block for block in injectors(slot) if block.request.wants(key, collection)
    ]
    is_number = isinstance(value, NUMBERS)
    if blocks and not is_tracing():
        value = _with_injected_metadata(value, key, collection, blocks)
    # A number is metadata, which a program cannot hold, so a lone one is traced. But an
    # int or a bool may steer Python, and stays as it is unless it is to be replaced.
    stays = isinstance(value, int) and not (
        blocks or any(request.tool in ("inject", "patch") for request in requests)
    )
    is_number = is_number and isinstance(value, NUMBERS)
    is_traced = is_number and bool(requests or (injects and not stays))
    info, given = _take_apart(value, key, collection, is_traced)
    arrays = given
    if requests:
        if slot is not None and injects:
            arrays = _call_host(info, arrays, slot, answers=True, records=False)
        arrays = _leave_marks(info, requests, arrays)
    if slot is not None:
        answers = injects and not requests
        arrays = _call_host(info, arrays, slot, answers=answers, records=True)
    return value if stays or arrays is given else info.skeleton.fill(arrays)
