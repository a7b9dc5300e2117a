"""The identity that marks a checkpoint. It uses JAX's less stable interfaces.

It is there to be found by the evaluator, which puts its tool's work in its place.
"""

from collections.abc import Sequence

import jax
import jax.core
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from jarp_eqx.trace._rules_primitive import (
    NO_BATCHED_BRANCH,
    UNORDERED,
    Axis,
    batch_in_front,
    keep_in_loops,
    zero_tangents,
)
from jarp_eqx.trace._site import Mark, out_of_reach

mark_p = Primitive("jarp_mark")
mark_p.multiple_results = True


def _is_transform(mark: Mark) -> bool:
    return mark.watch.tool in ("capture", "patch", "grad")


@mark_p.def_effectful_abstract_eval
def _abstract(
    *avals: jax.core.ShapedArray, mark: Mark
) -> tuple[Sequence[jax.core.ShapedArray], set[Effect]]:
    # With an effect, JAX neither drops a mark as dead code nor repeats it in remat.
    return avals, {NO_BATCHED_BRANCH if _is_transform(mark) else UNORDERED}


@mark_p.def_impl
def _left_in(*arrays: Array, mark: Mark) -> Sequence[Array]:
    """`inject` leaves the marks that it has no value for. Any other was missed."""
    if _is_transform(mark):
        raise out_of_reach(mark, "fold")
    return arrays


def _refuse_derivative(mark: Mark) -> None:
    """A derivative is built before the edit is in place, and so would leave it out."""
    if (tool := mark.watch.tool) in ("patch", "grad"):
        raise RuntimeError(
            f"{tool} cannot act on checkpoint {mark.site.key!r}, since the function "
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


def _batch(
    axis: Axis, arrays: Sequence[Array], dims: Sequence[int | None], *, mark: Mark
) -> tuple[Sequence[Array], Sequence[int | None]]:
    # For a transform every `vmap` adds an axis, so that shapes do not depend on what
    # happens to be batched. `inject` counts encounters as the host does.
    if not _is_transform(mark) and all(dim is None for dim in dims):
        return mark_p.bind(*arrays, mark=mark), dims
    mark = mark._replace(batch=(axis.size, *mark.batch))
    return mark_p.bind(*batch_in_front(axis, arrays, dims), mark=mark), [0] * len(dims)


mlir.register_lowering(mark_p, mlir.lower_fun(_left_in, multiple_results=True))
ad.primitive_jvps[mark_p] = _jvp
ad.primitive_transposes[mark_p] = _transpose
batching.fancy_primitive_batchers[mark_p] = _batch
keep_in_loops(mark_p, lambda params: params["mark"].site)
