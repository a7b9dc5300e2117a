"""Bounds: whether a value keeps them, and the map from all reals to those inside."""

import dataclasses
import math
from typing import Self, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jarp_eqx._core._arrays import (
    NUMBERS,
    gathered,
    is_shaped,
    kind_rank,
    refuse_masked,
)
from jarp_eqx._text import described, entry_name, short

_Side: TypeAlias = ArrayLike | list[float] | None
BoundsLike: TypeAlias = tuple[_Side, _Side]


@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """A lower and an upper bound of one shape, infinite where a side is open."""

    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def parse(cls, given: object, subject: str) -> Self:
        if not isinstance(given, tuple | list) or len(given) != 2:
            raise TypeError(
                f"{subject}: bounds are a pair (lower, upper), with None for an open "
                f"side; got {described(given)}."
            )
        lower, upper = map(_parse_side, given, (-np.inf, np.inf), [subject] * 2)
        try:
            bounds = cls(*np.broadcast_arrays(lower, upper))
        except ValueError:
            raise ValueError(
                f"{subject}: the bounds have the shapes {lower.shape} and "
                f"{upper.shape}, which do not broadcast together."
            ) from None
        return bounds.require_room(subject)

    def require_room(self, subject: str) -> Self:
        if (wrong := ~(self.lower < self.upper)).any():  # a NaN is wrong too
            raise ValueError(
                f"{subject}: the lower bound must be below the upper, but they are "
                f"{self.lower[wrong][0]!s} and {self.upper[wrong][0]!s}. Use None for "
                "an open side, and trainable=False for a fixed value."
            )
        return self

    @property
    def is_open(self) -> bool:
        return bool(np.isinf(self.lower).all() and np.isinf(self.upper).all())

    def __str__(self) -> str:
        sides = self.lower, self.upper
        texts = (f"{x.flat[0]:g}" if np.unique(x).size == 1 else "..." for x in sides)
        return "[{}, {}]".format(*texts)

    def fitted(self, shape: tuple[int, ...], dtype: DTypeLike, subject: str) -> Self:
        """These bounds for an array: as many axes, and rounded as its values are."""
        dtype = jnp.dtype(dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"{subject} has bounds, but is {dtype}. Bounds are for real floating "
                "values: write 1.0 for 1, or cast the array."
            )
        own = self.lower.shape
        padded = (1,) * (len(shape) - len(own)) + own
        if len(own) > len(shape) or any(
            a not in (1, b) for a, b in zip(padded, shape, strict=True)
        ):
            raise ValueError(
                f"{subject}: bounds of shape {own} do not broadcast to its shape "
                f"{shape}."
            )
        with np.errstate(over="ignore"):
            sides = (x.reshape(padded).astype(dtype) for x in (self.lower, self.upper))
            return type(self)(*sides).require_room(subject)

    def check(self, value: object, subject: str) -> None:
        """Refuse a concrete array or number that lies outside."""
        if isinstance(value, NUMBERS) and not is_shaped(value):
            value = np.asarray(value, complex if type(value) is complex else float)
        if not is_shaped(value):
            return
        array: jax.Array = value  # pyright: ignore[reportAssignmentType]
        bounds = self.fitted(array.shape, array.dtype, subject)
        if isinstance(array, jax.core.Tracer | jax.ShapeDtypeStruct):
            return
        with jax.core.eval_context():  # an outer jit would stage the comparison
            inside = (array >= bounds.lower) & (array <= bounds.upper)
            if inside.all():
                return
        index = np.unravel_index(np.argmin(gathered(inside)), array.shape)
        found = gathered(array)[index]
        lower, upper = (
            np.broadcast_to(x, array.shape)[index] for x in (bounds.lower, bounds.upper)
        )
        raise ValueError(
            f"{entry_name(subject, index)} is {found!s}, which is outside its "
            f"bounds [{lower!s}, {upper!s}]. Pass a value inside them, or widen them."
        )


def _parse_side(given: object, open_end: float, subject: str) -> np.ndarray:
    if isinstance(given, jax.core.Tracer):
        raise TypeError(
            f"{subject}: bounds must be concrete, but one is traced. Use Python "
            "numbers or NumPy arrays, or set the bounds outside jit."
        )
    refuse_masked(given, subject)
    side = np.asarray(open_end if given is None else given)
    if kind_rank(side.dtype) > 2:
        raise TypeError(f"{subject}: a bound must be real or None, got {short(given)}.")
    return side.astype(float)


def _sides(x: Array, lower: Array, upper: Array) -> tuple[Array, Array, Array, Array]:
    """Which sides each entry has, and finite bounds for the branches that it skips.

    An infinity or a NaN in a branch that `where` drops would still reach the gradient.
    """
    lower, upper = (
        jnp.broadcast_to(side.astype(x.dtype), x.shape) for side in (lower, upper)
    )
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    return (
        has_lower,
        has_upper,
        jnp.where(has_lower, lower, 0),
        jnp.where(has_upper, upper, 0),
    )


@jax.jit
def constrain(u: Array, lower: Array, upper: Array) -> Array:
    """A logistic curve between two bounds, and an exponential one beside one."""
    has_lower, has_upper, lower, upper = _sides(u, lower, upper)
    info = jnp.finfo(u.dtype)
    largest = math.log(info.max) - 1
    # Each half is measured from its own bound, where floats may lie closer together.
    half = upper / 2 - lower / 2  # the whole width may overflow
    up, down = half * jax.nn.sigmoid(u), half * jax.nn.sigmoid(-u)
    between = jnp.where(u < 0, lower + up + up, upper - down - down)
    above = lower + jnp.exp(jnp.minimum(u, largest))
    below = upper - jnp.exp(jnp.minimum(-u, largest))
    x = jnp.where(has_lower, jnp.where(has_upper, between, above), below)
    # Rounding must not reach a bound, where `unconstrain` and many models are infinite.
    first = jnp.maximum(jnp.nextafter(lower, info.max), lower + 4 * info.tiny)
    last = jnp.minimum(jnp.nextafter(upper, info.min), upper - 4 * info.tiny)
    fixed = jax.lax.stop_gradient(x)
    inside = jnp.clip(
        fixed,
        jnp.where(has_lower, first, info.min),
        jnp.where(has_upper, last, info.max),
    )
    return jnp.where(has_lower | has_upper, inside + (x - fixed), u)


@jax.jit
def unconstrain(x: Array, lower: Array, upper: Array) -> Array:
    has_lower, has_upper, lower, upper = _sides(x, lower, upper)
    scale = jnp.where(has_lower & has_upper, 0.5, 1.0)  # or a distance may overflow
    from_lower = jnp.log(jnp.where(has_lower, scale * x - scale * lower, 1))
    from_upper = jnp.log(jnp.where(has_upper, scale * upper - scale * x, 1))
    return jnp.where(has_lower | has_upper, from_lower - from_upper, x)


@jax.jit
def log_det(u: Array, lower: Array, upper: Array) -> Array:
    has_lower, has_upper, lower, upper = _sides(u, lower, upper)
    has_both = has_lower & has_upper
    log_width = jnp.log(jnp.where(has_both, upper / 2 - lower / 2, 1)) + math.log(2)
    between = log_width + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
    beside = jnp.where(has_lower, u, jnp.where(has_upper, -u, 0))
    return jnp.where(has_both, between, beside).sum(-1)
