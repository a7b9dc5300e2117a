"""`ValueMap`: from any real array to one that keeps its bounds, scale or transform."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import jax.tree_util as jtu
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from jarp_eqx._constraints._bounds import (
    Bounds,
    Transform,
    is_open_side,
    transform_name,
)
from jarp_eqx._partition._arrays import (
    AnyArray,
    at_least_float32,
    has_tracers,
    is_complex,
    is_concrete,
)
from jarp_eqx._partition._skeleton import Skeleton, partition


@jtu.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Interval:
    """Bounds as the argument of a program, in the dtype of the leaf that they are for.

    An open side is `None`, so that the program does only the work that is needed.
    """

    lower: AnyArray | None
    upper: AnyArray | None
    # Whether a side may be infinite for some entries, so that each must be looked at.
    has_gaps: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, fitted: Bounds) -> Self:
        lower, upper = (None if is_open_side(side) else side for side in fitted.sides)
        has_gaps = fitted.is_traced or any(
            side is not None and np.isinf(side).any() for side in (lower, upper)
        )
        return cls(lower, upper, has_gaps)

    @property
    def dtype(self) -> np.dtype:
        side: Any = self.upper if self.lower is None else self.lower
        return side.dtype

    def bounds(self) -> Bounds:
        def as_array(side: AnyArray | None, open_end: float) -> AnyArray:
            if side is None:
                return np.array(open_end, self.dtype)
            return side if has_tracers(side) else np.asarray(side)

        return Bounds(as_array(self.lower, -np.inf), as_array(self.upper, np.inf))


class _Sides(NamedTuple):
    """An interval, ready for computing with one array.

    A side that is missing is 0 here. An infinity would reach the gradient as a NaN,
    even from a branch that `where` drops.
    """

    lower: Array
    upper: Array
    has_lower: Array | bool
    has_upper: Array | bool

    @property
    def has_both(self) -> Array | bool:
        return self.has_lower & self.has_upper

    @property
    def has_any(self) -> Array | bool:
        return self.has_lower | self.has_upper

    @property
    def middle(self) -> Array:
        return self.lower / 2 + self.upper / 2

    @property
    def half_width(self) -> Array:
        """Half, since the whole width may overflow. It is 1 without both sides."""
        half = self.upper / 2 - self.lower / 2
        return _where(self.has_both, half, jnp.ones_like(half))


def _where(flag: Array | bool, a: ArrayLike, b: ArrayLike) -> Any:
    """`jnp.where`, which adds nothing to the program for a Python bool."""
    return (a if flag else b) if isinstance(flag, bool) else jnp.where(flag, a, b)


def _prepare(x: Array, interval: Interval) -> tuple[Array, _Sides]:
    """Bring an array and its interval to one rank, and to float32 at least."""
    x = x.astype(at_least_float32(x.dtype, interval.dtype))
    sides, flags = [], []
    for side in (interval.lower, interval.upper):
        array = jnp.asarray(0 if side is None else side).astype(x.dtype)
        array = array.reshape((1,) * (x.ndim - array.ndim) + array.shape)
        is_there = side is not None and (not interval.has_gaps or jnp.isfinite(array))
        sides.append(_where(is_there, array, jnp.zeros_like(array)))
        flags.append(is_there)
    return x, _Sides(sides[0], sides[1], flags[0], flags[1])


def _just_inside(side: Array, toward: int, dtype: np.dtype) -> Array:
    """The nearest value to a bound, on one side of it, that a leaf's dtype holds."""
    side = jax.lax.stop_gradient(side)
    own = side.astype(dtype)
    neighbour = jnp.nextafter(own, jnp.full_like(own, toward * jnp.finfo(dtype).max))
    # XLA takes the numbers nearest to zero for zero.
    normal = side + toward * 4 * float(jnp.finfo(at_least_float32(dtype)).tiny)
    further = jnp.maximum if toward > 0 else jnp.minimum
    return further(neighbour.astype(side.dtype), normal)


@jax.jit
def clip_inside(x: Array, interval: Interval) -> Array:
    """The nearest values that are strictly inside, even in the leaf's own dtype."""
    x, sides = _prepare(x, interval)
    end = min(float(jnp.finfo(dtype).max) for dtype in (interval.dtype, x.dtype))
    first = _where(sides.has_lower, _just_inside(sides.lower, 1, interval.dtype), -end)
    last = _where(sides.has_upper, _just_inside(sides.upper, -1, interval.dtype), end)
    return _where(sides.has_any, jnp.clip(x, first, last), x)


@jax.jit
def is_outside(x: Array, interval: Interval) -> Array:
    """Which entries break their bounds. A NaN does, and a value on a bound does not."""
    x, sides = _prepare(x, interval)
    is_below = sides.has_lower & ~(x >= sides.lower)
    return is_below | (sides.has_upper & ~(x <= sides.upper))


@jax.jit
def _constrain(u: Array, interval: Interval) -> Array:
    """A logistic curve between two bounds, and an exponential one beside one."""
    u, sides = _prepare(u, interval)
    # The one logistic curve is measured from the middle or from the nearer bound.
    # Measured from further away, it would round off the small values near each.
    half_gap = sides.half_width * jax.nn.sigmoid(jnp.where(u < 0, u, -u))
    from_bound = jnp.where(
        u < 0, sides.lower + half_gap + half_gap, sides.upper - half_gap - half_gap
    )
    from_middle = sides.middle + sides.half_width * jnp.tanh(u / 2)
    between = jnp.where(jnp.abs(u) < 1, from_middle, from_bound)

    largest = math.log(jnp.finfo(u.dtype).max) - 1
    gap = jnp.exp(jnp.minimum(_where(sides.has_lower, u, -u), largest))
    beside = _where(sides.has_lower, sides.lower + gap, sides.upper - gap)

    # Rounding must not reach a bound, where the inverse and many models are infinite.
    # The gradient stays that of the curve.
    x = _where(sides.has_both, between, beside)
    value = jax.lax.stop_gradient(x)
    return _where(sides.has_any, clip_inside(value, interval) + (x - value), u)


@jax.jit
def _unconstrain(x: Array, interval: Interval) -> Array:
    """The inverse of `_constrain`. It is finite only strictly inside the bounds."""
    x, sides = _prepare(x, interval)
    shrink = _where(sides.has_both, 0.5, 1.0)  # or a distance may overflow
    one = jnp.ones_like(x)
    to_lower = _where(sides.has_lower, shrink * x - shrink * sides.lower, one)
    to_upper = _where(sides.has_upper, shrink * sides.upper - shrink * x, one)
    from_bounds = jnp.log(to_lower) - jnp.log(to_upper)

    # XLA divides by `sides.half_width` through its reciprocal, which may underflow.
    half_width = _where(sides.has_both, to_lower + to_upper, one)
    offset = (x - sides.middle) / half_width
    is_central = sides.has_both & (jnp.abs(offset) < math.tanh(0.5))
    from_middle = 2 * jnp.arctanh(jnp.where(is_central, offset, 0))
    return _where(sides.has_any, jnp.where(is_central, from_middle, from_bounds), x)


@jax.jit
def _log_slopes(u: Array, interval: Interval) -> Array:
    """The log of the derivative of the map at each entry, in float32 at least."""
    u, sides = _prepare(u, interval)
    log_width = jnp.log(sides.half_width) + math.log(2)
    between = log_width + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
    beside = _where(sides.has_lower, u, _where(sides.has_upper, -u, jnp.zeros_like(u)))
    return _where(sides.has_both, between, beside)


class WholeTransform:
    """Keeps JAX from looking into a transform that it cannot flatten.

    NumPyro registers every subclass of its `Transform` as a PyTree, even one that has
    no `tree_flatten`. Pickles name this class.
    """

    def __init__(self, transform: Transform) -> None:
        self.transform = transform

    def __hash__(self) -> int:
        return id(self.transform)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WholeTransform) and self.transform is other.transform


@jtu.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ValueMap:
    """From one unconstrained array to its natural value, in float32 at least.

    It has either a transform, or else a scale, bounds, or both.
    """

    scale: AnyArray | None = None  # 1 for the entries that have a bound
    bounds: Interval | None = None
    # Partitioned, since JAX must neither hash a transform nor trace its metadata.
    transform: tuple[list[Array], Skeleton] | None = None

    @classmethod
    def of_transform(cls, transform: Transform) -> Self:
        try:
            return cls(transform=partition(transform))
        except NotImplementedError:
            return cls(transform=partition(WholeTransform(transform)))

    def _transform(self) -> Transform | None:
        if self.transform is None:
            return None
        arrays, skeleton = self.transform
        whole = skeleton.fill(arrays)
        return whole.transform if isinstance(whole, WholeTransform) else whole

    def __call__(self, u: Array) -> Array:
        if (transform := self._transform()) is not None:
            return transform(u)
        x = u if self.scale is None else u * self.scale.astype(u.dtype)
        return x if self.bounds is None else _constrain(x, self.bounds)

    def inverse(self, x: Array) -> Array:
        """The unconstrained array. It need not be finite if `x` is no valid start."""
        x = widened(x)
        if (transform := self._transform()) is not None:
            return transform.inv(x)
        u = x if self.bounds is None else _unconstrain(x, self.bounds)
        return u if self.scale is None else u / self.scale.astype(u.dtype)

    def log_det_terms(self, u: Array) -> Iterator[Array]:
        """Arrays whose entries all add up to the log of the Jacobian determinant."""
        if (transform := self._transform()) is not None:
            yield transform.log_abs_det_jacobian(u, transform(u))
        if self.scale is not None and u.size:
            num_reals = u.size * (2 if is_complex(u.dtype) else 1)
            yield num_reals / self.scale.size * jnp.log(self.scale)
        if self.bounds is not None:
            yield _log_slopes(u, self.bounds)

    def __str__(self) -> str:
        def text(array: AnyArray | None, open_end: str = "") -> str:
            if array is None:
                return open_end
            is_one_number = is_concrete(array) and array.size == 1
            return f"{array.item():g}" if is_one_number else "..."

        if (transform := self._transform()) is not None:
            return f"by {transform_name(transform)}"
        notes = [] if self.scale is None else [f"scale {text(self.scale)}"]
        if self.bounds is not None:
            lower, upper = self.bounds.lower, self.bounds.upper
            notes.append(f"in [{text(lower, '-inf')}, {text(upper, 'inf')}]")
        return ", ".join(notes)


def widened_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if is_complex(dtype) else at_least_float32(dtype)


def widened(x: Array) -> Array:
    """The array in float32 at least, and not weakly typed."""
    return jax.lax.convert_element_type(x, widened_dtype(x.dtype))
