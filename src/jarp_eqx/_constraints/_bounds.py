"""What a field may declare about its values: bounds, or a transform."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Protocol, Self, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, PyTree

from jarp_eqx._partition._arrays import (
    AnyArray,
    all_gathered,
    gathered,
    has_tracers,
    is_python_number,
    is_shaped,
    kind_rank,
    refuse_unit_or_mask,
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
    refuse_unit_or_mask(given, subject)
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


def is_open_side(side: AnyArray) -> bool:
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
        refuse_unit_or_mask(given, subject)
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
        return all(map(is_open_side, self.sides))

    @property
    def key(self) -> Hashable:
        """Equal for concrete bounds that are the same."""
        return tuple((side.dtype, side.shape, side.tobytes()) for side in self.sides)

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
        """The last result of `fitted`: a class's instances mostly have one shape."""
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

    def outside(self, value: np.ndarray) -> np.ndarray:
        """Which entries break these fitted bounds. A NaN does."""
        return ~((self.lower <= value) & (value <= self.upper))

    def refusal(self, value: AnyArray, subject: str) -> ValueError:
        """The error for the first entry that is outside these fitted bounds."""
        value = gathered(value)
        index = np.unravel_index(np.argmax(self.outside(value)), value.shape)
        lower, upper = (np.broadcast_to(x, value.shape)[index] for x in self.sides)
        return ValueError(
            f"{entry_name(subject, index)} is {value[index]!s}, which is outside its "
            f"bounds [{lower!s}, {upper!s}]. Pass a value inside them, or widen them."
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


def check_bounds(bounds: Bounds, value: PyTree, subject: str, is_hidden: bool) -> None:
    """Refuse a concrete array or number that lies outside its bounds."""
    for fitted, array, _ in find_outside([(bounds, value, subject)]):
        if is_hidden:
            raise ValueError(f"{subject} is outside its bounds {bounds}.")
        raise fitted.refusal(array, subject)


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
