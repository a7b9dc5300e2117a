"""Bounds: whether a value keeps them, and the map from all reals to those inside."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import (
    AnyArray,
    all_gathered,
    at_least_float32,
    gathered,
    has_tracers,
    is_python_number,
    is_shaped,
    kind_rank,
    refuse_masked,
)
from jarp_eqx._text import described, entry_name, short

_Side: TypeAlias = ArrayLike | list[float] | None
BoundsLike: TypeAlias = tuple[_Side, _Side]


class Transform(Protocol):
    """NumPyro's interface for a map from unconstrained arrays to natural ones."""

    def __call__(self, u: Any, /) -> Any: ...
    @property
    def inv(self) -> Callable[[Any], Any]: ...
    def log_abs_det_jacobian(self, u: Any, x: Any, /) -> Any: ...


def parse_transform(given: Any, subject: str) -> Transform:
    methods = (getattr(given, name, None) for name in ("inv", "log_abs_det_jacobian"))
    if isinstance(given, type) or not all(map(callable, (given, *methods))):
        raise TypeError(
            f"{subject}: a transform is an object with t(u), t.inv(x) and "
            f"t.log_abs_det_jacobian(u, x); got {described(given)}. For a NumPyro "
            "constraint, pass biject_to(constraint)."
        )
    return given


def transform_name(transform: Transform) -> str:
    return type(transform).__name__


def real_array(given: object, what: str, subject: str) -> AnyArray:
    """A bound or a scale as an array: NumPy's, unless it is traced."""
    refuse_masked(given, subject)
    array = jnp.asarray(given) if has_tracers(given) else np.asarray(given)
    if kind_rank(array.dtype) > 2:
        raise TypeError(f"{subject}: {what} must be real or None, got {short(given)}.")
    return array.astype(float) if isinstance(array, np.ndarray) else array


def padded(array: AnyArray, shape: tuple[int, ...], what: str, subject: str) -> Any:
    """Give an array that broadcasts to `shape` as many axes, and no more entries."""
    own = (1,) * (len(shape) - array.ndim) + array.shape
    if len(own) > len(shape) or any(
        a not in (1, b) for a, b in zip(own, shape, strict=True)
    ):
        raise ValueError(
            f"{subject}: {what} of shape {array.shape} do not broadcast to its shape "
            f"{shape}."
        )
    return array.reshape(own)


def _is_open(side: AnyArray) -> bool:
    return isinstance(side, np.ndarray) and bool(np.isinf(side).all())


@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """A lower and an upper bound as the user gave them, infinite where one is open.

    Each is a NumPy array, or for `parameters` a tracer.
    """

    lower: Any
    upper: Any

    @classmethod
    def parse(cls, given: object, subject: str, may_trace: bool = False) -> Self:
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError(
                f"{subject}: bounds are a pair (lower, upper), with None for an open "
                f"side; got {described(given)}."
            )
        if not may_trace and has_tracers(given):
            raise TypeError(
                f"{subject}: bounds must be concrete, but one is traced. Use Python "
                "numbers or NumPy arrays, or give them to jarp.parameters."
            )
        lower, upper = (
            real_array(open_end if side is None else side, "a bound", subject)
            for side, open_end in zip(given, (-np.inf, np.inf), strict=True)
        )
        try:
            np.broadcast_shapes(lower.shape, upper.shape)
        except ValueError:
            raise ValueError(
                f"{subject}: the bounds have the shapes {lower.shape} and "
                f"{upper.shape}, which do not broadcast together."
            ) from None
        return cls(lower, upper)._require_room(subject)

    @property
    def sides(self) -> tuple[Any, Any]:
        return self.lower, self.upper

    @property
    def is_traced(self) -> bool:
        return not all(isinstance(side, np.ndarray) for side in self.sides)

    @functools.cached_property
    def is_open(self) -> bool:
        return all(map(_is_open, self.sides))

    def _require_room(self, subject: str) -> Self:
        if not self.is_traced and not (self.lower < self.upper).all():  # or a NaN
            lower, upper = np.broadcast_arrays(*self.sides)
            wrong = ~(lower < upper)
            raise ValueError(
                f"{subject}: the lower bound must be below the upper, but they are "
                f"{lower[wrong][0]!s} and {upper[wrong][0]!s}. Use None for an open "
                "side, and trainable=False for a fixed value."
            )
        return self

    def __str__(self) -> str:
        def text(side: Any) -> str:
            is_one = isinstance(side, np.ndarray) and np.unique(side).size == 1
            return f"{float(side.flat[0]):g}" if is_one else "..."

        return "[{}, {}]".format(*map(text, self.sides))

    @functools.cached_property
    def _last_fit(self) -> list[Any]:
        """The instances of a class mostly have one shape, so `fitted` keeps this."""
        return []

    def fitted(self, shape: tuple[int, ...], dtype: DTypeLike, subject: str) -> Self:
        """These bounds for an array: as many axes, and rounded as its values are."""
        if self._last_fit and (last := self._last_fit[0])[:2] == (shape, dtype):
            return last[2]
        dtype = jnp.dtype(dtype)
        if kind_rank(dtype) != 2:
            raise TypeError(
                f"{subject} has bounds, but is {dtype}. Bounds are for real floating "
                "values: write 1.0 for 1, or cast the array."
            )
        with np.errstate(over="ignore"):
            sides = [
                padded(x, shape, "bounds", subject).astype(dtype) for x in self.sides
            ]
        fitted = type(self)(*sides)._require_room(subject)
        self._last_fit[:] = [(shape, dtype, fitted)]
        return fitted

    def intersection(self, other: Self, subject: str) -> Self:
        def tighter(name: str, a: AnyArray, b: AnyArray) -> AnyArray:
            xp: Any = jnp if has_tracers((a, b)) else np
            return xp.asarray(getattr(xp, name)(a, b))

        sides = map(tighter, ("maximum", "minimum"), self.sides, other.sides)
        return type(self)(*sides)._require_room(subject)

    def held_in(self, dtype: np.dtype) -> Self:
        """Bounds for values of another dtype, that keep these once they are rounded."""
        if self.is_traced or self.lower.dtype == dtype:
            return type(self)(*(side.astype(dtype) for side in self.sides))
        inward = map(np.nextafter, self.sides, reversed(self.sides))
        pairs = zip(self.sides, inward, strict=True)
        return type(self)(
            *(np.where(np.isinf(a), a, b).astype(dtype) for a, b in pairs)
        )

    def interval(self) -> "Interval":
        """Fitted bounds in the form that the map takes."""
        lower, upper = (None if _is_open(side) else side for side in self.sides)
        has_gaps = self.is_traced or any(
            side is not None and np.isinf(side).any() for side in (lower, upper)
        )
        return Interval(lower, upper, has_gaps)

    def outside(self, value: np.ndarray) -> np.ndarray:
        """Which entries break these fitted bounds. A NaN does."""
        return ~((self.lower <= value) & (value <= self.upper))

    def refusal(
        self,
        value: AnyArray,
        name_of: Callable[[Sequence[Any]], str],
        unconstrained: AnyArray | None = None,
    ) -> ValueError:
        """The error for the first entry that is outside, or has no `unconstrained`."""
        value = gathered(value)
        if unconstrained is None:
            wrong = self.outside(value)
            fault, fix = "outside", "Pass a value inside them, or widen them"
        else:
            is_bounded = np.isfinite(self.lower) | np.isfinite(self.upper)
            wrong = is_bounded & ~np.isfinite(gathered(unconstrained))
            fault, fix = (
                "not strictly inside",
                "Start from a value a little inside them",
            )
        index = np.unravel_index(np.argmax(wrong), value.shape)
        lower, upper = (np.broadcast_to(x, value.shape)[index] for x in self.sides)
        return ValueError(
            f"{name_of(index)} is {value[index]!s}, which is {fault} its bounds "
            f"[{lower!s}, {upper!s}]. {fix}."
        )


# Up to this size, reading an array is quicker than running a program on it.
_READ_WHOLE = 16_384


@functools.partial(jax.jit, static_argnums=1)
def _extremes(arrays: Sequence[Array], axes: Sequence[tuple[int, ...]]) -> list[Array]:
    def ends(x: Array, over: tuple[int, ...]) -> Array:
        both = [f(x, over, keepdims=True) for f in (jnp.min, jnp.max)]
        has_nan = jnp.isnan(x).any(over, keepdims=True)  # XLA's `min` may drop one
        return jnp.stack([jnp.where(has_nan, jnp.nan, end) for end in both])

    return list(map(ends, arrays, axes))


def check_bounds(items: Iterable[tuple[Bounds, PyTree, str]]) -> None:
    """Refuse a concrete array or number that lies outside, given with its name."""
    for bounds, value, subject in find_outside(items):
        raise bounds.refusal(value, functools.partial(entry_name, subject))


def find_outside(
    items: Iterable[tuple[Bounds, PyTree, str]],
) -> list[tuple[Bounds, AnyArray, str]]:
    """Those of the items whose value is concrete and breaks its bounds.

    However many there are, it waits for the device once, and sends it nothing.
    """
    rows, large = [], collections.defaultdict(list)
    for bounds, value, subject in items:
        if is_python_number(value):
            value = np.asarray(value, complex if type(value) is complex else float)
        if not is_shaped(value):
            continue
        fitted = bounds.fitted(value.shape, value.dtype, subject)
        if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
            continue
        if isinstance(value, jax.Array) and value.size > _READ_WHOLE:
            sizes = enumerate(np.broadcast(*fitted.sides).shape)
            axes = tuple(axis for axis, size in sizes if size == 1)
            large[value.sharding].append((len(rows), value, axes))
        rows.append((fitted, value, subject))
    to_read = [value for _, value, _ in rows]
    for group in large.values():
        positions, arrays, axes = zip(*group, strict=True)
        with jax.core.eval_context():  # an outer jit would stage it
            for position, ends in zip(positions, _extremes(arrays, axes), strict=True):
                to_read[position] = ends
    pairs = zip(rows, all_gathered(to_read), strict=True)
    return [row for row, read in pairs if row[0].outside(read).any()]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Interval:
    """Bounds as the argument of a program, in the dtype of the leaf that they are for.

    An open side is `None`, so that the program does only the work that is needed.
    """

    lower: AnyArray | None
    upper: AnyArray | None
    # Whether a side may be infinite for some entries, so that each must be looked at.
    has_gaps: bool = dataclasses.field(metadata={"static": True})

    @property
    def dtype(self) -> np.dtype:
        side: Any = self.upper if self.lower is None else self.lower
        return side.dtype

    def bounds(self) -> Bounds:
        sides = zip((self.lower, self.upper), (-np.inf, np.inf), strict=True)
        return Bounds(
            *(
                x if has_tracers(x) else np.array(end if x is None else x, self.dtype)
                for x, end in sides
            )
        )


def _where(flag: Any, a: ArrayLike, b: ArrayLike) -> Any:
    return (a if flag else b) if isinstance(flag, bool) else jnp.where(flag, a, b)


def _unpack(x: Array, interval: Interval) -> tuple[Array, Any, Any, Array, Array]:
    """`x` in the dtype to work in, whether it has each side, and the sides.

    A side that is missing is 0: an infinity or a NaN in a branch that `where` drops
    would still reach the gradient.
    """
    x = x.astype(at_least_float32(x.dtype, interval.dtype))
    flags, sides = [], []
    for side in (interval.lower, interval.upper):
        array = jnp.asarray(0 if side is None else side).astype(x.dtype)
        array = array.reshape((1,) * (x.ndim - array.ndim) + array.shape)
        flags.append(
            side is not None and (not interval.has_gaps or jnp.isfinite(array))
        )
        sides.append(_where(flags[-1], array, jnp.zeros_like(array)))
    return x, flags[0], flags[1], sides[0], sides[1]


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
def constrain(u: Array, interval: Interval) -> Array:
    """A logistic curve between two bounds, and an exponential one beside one.

    The result is at least float32, and stays inside when cast to the leaf's dtype.
    """
    u, has_lower, has_upper, lower, upper = _unpack(u, interval)
    largest = math.log(jnp.finfo(u.dtype).max) - 1
    # Each half is measured from its own bound, where floats may lie closer together.
    half = upper / 2 - lower / 2  # the whole width may overflow
    step = half * jax.nn.sigmoid(jnp.where(u < 0, u, -u))
    between = jnp.where(u < 0, lower + step + step, upper - step - step)
    distance = jnp.exp(jnp.minimum(_where(has_lower, u, -u), largest))
    beside = _where(has_lower, lower + distance, upper - distance)
    x = _where(has_lower & has_upper, between, beside)
    # Rounding must not reach a bound, where `unconstrain` and many models are infinite.
    end = min(float(jnp.finfo(dtype).max) for dtype in (interval.dtype, u.dtype))
    first = _where(has_lower, _just_inside(lower, 1, interval.dtype), -end)
    last = _where(has_upper, _just_inside(upper, -1, interval.dtype), end)
    fixed = jax.lax.stop_gradient(x)
    return _where(has_lower | has_upper, jnp.clip(fixed, first, last) + (x - fixed), u)


@jax.jit
def unconstrain(x: Array, interval: Interval) -> tuple[Array, Array]:
    """The inverse of `constrain`, and whether all of `x` is strictly inside."""
    x, has_lower, has_upper, lower, upper = _unpack(x, interval)
    scale = _where(has_lower & has_upper, 0.5, 1.0)  # or a distance may overflow
    one = jnp.ones_like(x)
    from_lower = jnp.log(_where(has_lower, scale * x - scale * lower, one))
    from_upper = jnp.log(_where(has_upper, scale * upper - scale * x, one))
    u = from_lower - from_upper
    return _where(has_lower | has_upper, u, x), jnp.isfinite(u).all()


@jax.jit
def log_slopes(u: Array, interval: Interval) -> Array:
    """The log of the derivative of `constrain` at each entry, in float32 at least."""
    u, has_lower, has_upper, lower, upper = _unpack(u, interval)
    has_both = has_lower & has_upper
    log_width = jnp.log(_where(has_both, upper / 2 - lower / 2, 1.0)) + math.log(2)
    between = log_width + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
    beside = _where(has_lower, u, _where(has_upper, -u, jnp.zeros_like(u)))
    return _where(has_both, between, beside)
