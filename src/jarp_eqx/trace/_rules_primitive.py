"""What the two checkpoint primitives share. It uses JAX's less stable interfaces."""

import itertools
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.core
from jax.experimental import io_callback
from jax.extend.core import Effect, JaxprEqn, Primitive, Var
from jax.interpreters import ad, batching, partial_eval
from jaxtyping import Array

from jarp_eqx._core._contexts import Params
from jarp_eqx.trace._site import Site


def _effect_of(call: Callable[[], object]) -> Effect:
    with jax.core.eval_context():
        (effect,) = jax.make_jaxpr(call)().effects
    return effect


# JAX's effects for printing are the ones that it allows in every transform.
ORDERED = _effect_of(lambda: jax.debug.callback(lambda: None, ordered=True))
UNORDERED = _effect_of(lambda: jax.debug.callback(lambda: None))
_IO = _effect_of(lambda: io_callback(lambda: None, None))


class _NoBatchedBranch(type(UNORDERED)):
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


def keep_in_loops(primitive: Primitive, site_of: Callable[[Params], Site]) -> None:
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
