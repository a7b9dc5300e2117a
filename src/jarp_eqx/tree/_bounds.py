"""The bounds of one field: whether they make sense, and whether a value keeps them."""

import dataclasses
from typing import Self, TypeAlias

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jarp_eqx._text import described, short
from jarp_eqx.tree._data import NUMBERS, gathered, is_shaped, kind_rank, refuse_masked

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
        entry = f"[{','.join(map(str, index))}]" if index else ""
        raise ValueError(
            f"{subject}{entry} is {found!s}, which is outside its bounds "
            f"[{lower!s}, {upper!s}]. Pass a value inside them, or widen them."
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
