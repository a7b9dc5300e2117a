"""What the two checkpoint primitives share. It uses JAX's less stable interfaces."""

from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.core
from jax.experimental import io_callback
from jax.extend.core import Effect
from jax.interpreters import ad, batching
from jaxtyping import Array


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
