"""The bounds of a whole vector, kept for its bounded leaves alone."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._core._arrays import (
    at_least_float32,
    on_device,
    replicated,
    x64_is_on,
)
from jarp_eqx._core._bounds import Bounds, Interval, constrain, log_slopes, unconstrain
from jarp_eqx._core._paths import Part, Patterns, marked_fields, shown
from jarp_eqx._ravel._kernels import Plan, Shape

# A long run of entries is cut out by a slice. Each slice takes time to compile, so all
# the other bounded entries share one if they lie close, and else go by their indices.
_LONG = 1024
_MAX_SLICES = 16
_SHORT_SPAN = 2**14


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a vector's bounds, which must hold an infinity."""
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return (
        jnp.finfo(dtype).dtype if is_inexact else jax.dtypes.canonicalize_dtype(float)
    )


def _compact(side: np.ndarray) -> np.ndarray:
    """Cut each axis along which nothing changes, so that equal bounds look alike."""
    for axis in range(side.ndim if side.size > 1 else 0):
        if (side == (first := side.take([0], axis))).all():
            side = first
    return side.reshape(()) if side.size == 1 else side


def _key(bounds: Bounds) -> tuple[object, ...]:
    return tuple((x.dtype, x.shape, x.tobytes()) for x in bounds.sides)


class _Run(NamedTuple):
    """Entries that lie side by side, and a shape that their bounds broadcast to."""

    start: int
    shape: Shape
    bounds: Bounds

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


# Entries that are mapped together: a start and a shape, or `None` to go by indices.
_Place = tuple[int, Shape] | None
_Group = tuple[Any, Interval]  # the indices or `None`, and the bounds


class VectorBounds:
    """The bounds of each leaf that has any, by its index, as hashable metadata."""

    def __init__(self, by_leaf: Mapping[int, Bounds], plan: Plan) -> None:
        self.by_leaf = {
            leaf: Bounds(*map(_compact, bounds.sides))
            for leaf, bounds in by_leaf.items()
            if plan.sizes[leaf] and not bounds.is_open
        }
        self._plan = plan
        self._key = tuple((leaf, _key(b)) for leaf, b in self.by_leaf.items())
        self._groups: dict[bool, tuple[tuple[_Place, ...], list[_Group]]] = {}

    def __bool__(self) -> bool:
        return bool(self.by_leaf)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorBounds) and self._key == other._key

    def whole(self, side: int, dtype: np.dtype) -> np.ndarray:
        """The lower (0) or the upper (1) bound of every entry."""
        vector = np.full(self._plan.size, np.inf if side else -np.inf, dtype)
        for run in self._runs():
            vector[run.start : run.stop].reshape(run.shape)[...] = run.bounds.sides[
                side
            ]
        return vector

    def _runs(self) -> list[_Run]:
        runs: list[_Run] = []
        for leaf, bounds in self.by_leaf.items():
            run = _Run(self._plan.offsets[leaf], self._plan.shapes[leaf], bounds)
            if not (bounds.lower.ndim or bounds.upper.ndim):
                goes_on = runs and runs[-1].stop == run.start
                is_same = goes_on and _key(runs[-1].bounds) == _key(bounds)
                start = runs.pop().start if is_same else run.start
                run = _Run(start, (run.stop - start,), bounds)
            runs.append(run)
        return runs

    def _on_host(self) -> Iterator[tuple[_Place, np.ndarray | None, Bounds]]:
        runs = sorted(self._runs(), key=lambda run: run.start - run.stop)
        long = [run for run in runs[:_MAX_SLICES] if run.stop - run.start >= _LONG]
        yield from (((run.start, run.shape), None, run.bounds) for run in long)
        rest = sorted(runs[len(long) :], key=lambda run: run.start)
        for dtype in dict.fromkeys(run.bounds.lower.dtype for run in rest):
            alike = [run for run in rest if run.bounds.lower.dtype == dtype]
            start, stop = alike[0].start, alike[-1].stop
            indices = np.concatenate([np.arange(r.start, r.stop) for r in alike])
            sides = [
                np.concatenate(
                    [np.broadcast_to(r.bounds.sides[i], r.shape).ravel() for r in alike]
                )
                for i in (0, 1)
            ]
            if stop - start > max(2 * len(indices), _SHORT_SPAN):
                yield None, indices, Bounds(*map(_compact, sides))
                continue
            filled = np.full((2, stop - start), [[-np.inf], [np.inf]], dtype)
            filled[:, indices - start] = sides
            yield (start, (stop - start,)), None, Bounds(*map(_compact, filled))

    def groups(self) -> tuple[tuple[_Place, ...], list[_Group]]:
        """The last two arguments of the programs below. They go to the device once."""
        if (x64 := x64_is_on()) not in self._groups:
            found = list(self._on_host())
            groups = [(indices, bounds.interval()) for _, indices, bounds in found]
            self._groups[x64] = tuple(place for place, *_ in found), on_device(groups)
        return self._groups[x64]


def _take(vector: Array, place: _Place, indices: Array | None) -> Array:
    if place is None:
        return replicated(vector).at[..., indices].get(mode="promise_in_bounds")
    start, shape = place
    if shape == vector.shape[-1:]:
        return vector
    piece = replicated(vector)[..., start : start + math.prod(shape)]
    return piece.reshape(*vector.shape[:-1], *shape)


def _put(vector: Array, place: _Place, indices: Array | None, piece: Array) -> Array:
    piece = piece.astype(vector.dtype)
    if place is None:
        entries = replicated(vector).at[..., indices]
        return entries.set(piece, indices_are_sorted=True, unique_indices=True)
    start, shape = place
    if shape == vector.shape[-1:]:
        return piece
    piece = piece.reshape(*vector.shape[:-1], math.prod(shape))
    return jax.lax.dynamic_update_slice_in_dim(replicated(vector), piece, start, -1)


@functools.partial(jax.jit, static_argnums=1)
def constrain_vector(
    u: Array, places: Sequence[_Place], groups: Sequence[_Group]
) -> Array:
    x = u  # slices may overlap, but each entry has its bounds in only one
    for place, (indices, interval) in zip(places, groups, strict=True):
        x = _put(x, place, indices, constrain(_take(x, place, indices), interval))
    return x


@functools.partial(jax.jit, static_argnums=1)
def unconstrain_vector(
    x: Array, places: Sequence[_Place], groups: Sequence[_Group]
) -> tuple[Array, Array]:
    """Also tells whether every entry is strictly inside its bounds."""
    u, are_inside = x, jnp.array(True)
    for place, (indices, interval) in zip(places, groups, strict=True):
        piece, is_inside = unconstrain(_take(u, place, indices), interval)
        u, are_inside = _put(u, place, indices, piece), are_inside & is_inside
    return u, are_inside


@functools.partial(jax.jit, static_argnums=1)
def log_det_vector(
    u: Array, places: Sequence[_Place], groups: Sequence[_Group]
) -> Array:
    total = jnp.zeros(u.shape[:-1], at_least_float32(u.dtype))
    for place, (indices, interval) in zip(places, groups, strict=True):
        slopes = log_slopes(_take(u, place, indices), interval)
        total += slopes.sum(range(total.ndim, slopes.ndim)).astype(total.dtype)
    return total


def bounds_at(
    found: Sequence[Part],
    leaf: Part,
    dtype: np.dtype,
    given: Patterns,
    may_trace: bool = False,
) -> Bounds | None:
    """The fitted bounds of a leaf: the `given` ones, or else those declared."""
    subject, shape = shown(leaf.path), np.shape(leaf.value)
    if (index := given.winner(leaf.path)) is None:
        own = [declared.bounds for _, declared in marked_fields(found, leaf)]
    else:
        pair = given.values[index]
        if pair is not None and not isinstance(pair, Bounds):  # once for all its leaves
            pair = given.values[index] = Bounds.parse(pair, subject, may_trace)
        own = [pair]
    result = None
    for bounds in own:
        if bounds is not None and not bounds.is_open:
            fitted = bounds.fitted(shape, dtype, subject)
            result = fitted if result is None else result.intersection(fitted, subject)
    return None if result is None or result.is_open else result
