"""The bounds of a whole vector, and the map from all real vectors to those inside."""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._ravel._entries import EntryMask
from jarp_eqx._ravel._plan import Plan
from jarp_eqx._text import described
from jarp_eqx.tree._bounds import Bounds, BoundsLike
from jarp_eqx.tree._parts import Part, marked_fields
from jarp_eqx.tree._patterns import Patterns
from jarp_eqx.tree._walk import shown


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
    if not isinstance(given, Mapping):
        raise TypeError(
            'ravel takes bounds by pattern, as in bounds={"**.rate": (0, None)}; got '
            f"{described(given)}."
        )
    if not given and not any(part.declared and part.declared.bounds for part in found):
        return None
    patterns = Patterns(list(given), "ravel(bounds=)").check(
        [part.path for part in found]
    )
    pairs = list(given.values())
    parsed: dict[int, Bounds] = {}
    lower = np.full(plan.size, -np.inf, real_dtype(plan.dtype))
    upper = -lower
    for index, (leaf, place) in enumerate(zip(leaves, plan.slices, strict=True)):
        if covering := patterns.covering(leaf.path):
            if (last := max(covering)) not in parsed:
                pair = (None, None) if pairs[last] is None else pairs[last]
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
