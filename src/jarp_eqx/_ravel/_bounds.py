"""The bounds of a whole vector."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jarp_eqx._core._bounds import Bounds, BoundsLike
from jarp_eqx._core._paths import Part, Patterns, marked_fields, shown
from jarp_eqx._core._selection import EntryMask
from jarp_eqx._ravel._kernels import Plan


class VectorBounds:
    """The lower and the upper bound of each entry, as hashable metadata."""

    def __init__(self, lower: np.ndarray, upper: np.ndarray) -> None:
        self.lower, self.upper = lower, upper
        self._key = lower.dtype, lower.tobytes(), upper.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, VectorBounds) and self._key == other._key

    def require_inside(self, values: np.ndarray, name_of: Callable[[int], str]) -> None:
        lower, upper = (side.astype(values.dtype) for side in (self.lower, self.upper))
        is_bounded = np.isfinite(lower) | np.isfinite(upper)
        wrong = is_bounded & ~((lower < values) & (values < upper))
        if wrong.any():
            *_, position = index = np.unravel_index(wrong.argmax(), wrong.shape)
            raise ValueError(
                f"unconstrain: {name_of(int(position))} is {values[index]!s}, which is "
                f"not strictly inside its bounds [{lower[position]!s}, "
                f"{upper[position]!s}]. Start from a value a little inside them."
            )


def real_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a vector's bounds, which must hold an infinity."""
    is_inexact = jnp.issubdtype(dtype, jnp.inexact)
    return (
        jnp.finfo(dtype).dtype if is_inexact else jax.dtypes.canonicalize_dtype(float)
    )


def vector_bounds(
    found: Sequence[Part],
    leaves: Sequence[Part],
    plan: Plan,
    entries: Mapping[int, EntryMask],
    given: Mapping[str, BoundsLike | None],
) -> VectorBounds | None:
    """The bounds of the selected `leaves`: the `given` ones, or their fields'."""
    patterns = Patterns.of(given, "ravel(bounds=)", '{"**.rate": (0, None)}')
    if not given and not any(part.declared and part.declared.bounds for part in found):
        return None
    patterns.check([part.path for part in found])
    parsed: dict[int, Bounds] = {}
    lower = np.full(plan.size, -np.inf, real_dtype(plan.dtype))
    upper = -lower
    for index, (leaf, place) in enumerate(zip(leaves, plan.slices, strict=True)):
        if (last := patterns.winner(leaf.path)) is not None:
            if last not in parsed:
                pair = patterns.values[last]
                pair = (None, None) if pair is None else pair
                parsed[last] = Bounds.parse(pair, shown(leaf.path))
            own = [parsed[last]]
        else:
            own = [declared.bounds for _, declared in marked_fields(found, leaf)]
        for bounds in own:
            if bounds is None or bounds.is_open:
                continue
            shape = np.shape(leaf.value)
            bounds = bounds.fitted(shape, plan.dtypes[index], shown(leaf.path))
            for vector, side, tighter in (
                (lower, bounds.lower, np.maximum),
                (upper, bounds.upper, np.minimum),
            ):
                side = np.broadcast_to(side, shape).astype(vector.dtype)
                side = entries[index].take(side) if index in entries else side.ravel()
                vector[place] = tighter(vector[place], side)
    return None if Bounds(lower, upper).is_open else VectorBounds(lower, upper)
