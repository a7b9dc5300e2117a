"""`Trials`: tell a change along a flat axis from rounding, by repeating it.

With Unix times in float32, `a * time + b` has a flat axis just as `a * b` has. But it
only looks flat: the slope that it hides is real, and widens the errors of other values.
That slope is smaller than the rounding of one decomposed matrix. So we take a few
random steps along the flat axes, and repeat each from a start that differs in its last
digits. A change that comes from rounding differs between the two. A real one does not.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._fitting._coordinates import Coordinates, for_each, tangent_sizes
from jarp_eqx._fitting._spread import Spread, matmul, norm
from jarp_eqx._partition._arrays import has_tracers

_NUM_TRIALS = 16
# The second half of the trials repeats the first, with steps this much shorter.
_REPEAT_LENGTH = 0.7
# How far the starts lie apart, in multiples of one rounding. Starts that are closer
# than this may get the same rounding errors.
_JITTER = 10
# A change is real if the sum of a trial and its repeat is more than this many times
# their difference.
_AGREEMENT = 7


class Trials(NamedTuple):
    """Steps along the flat axes, with a row for each trial.

    Attributes:
        starts: The point where each step starts.
        tangents: The steps, in natural units.
        strays: How far each also goes along the other axes, in `Spread.units`.
    """

    starts: Array
    tangents: Array
    strays: Array


def run_trials(
    space: Coordinates,
    spread: Spread,
    point: Array,
    minimum: Array,
    slopes: Callable[[Array], Array],
    size: int,
) -> Trials:
    """Step along the flat axes, and measure how far each step strays from them.

    Args:
        space: The coordinates.
        spread: The axes.
        point: The fit, where the axes were found.
        minimum: The bottom of the cost, which may be a little way from the fit.
        slopes: Takes a point. For each coordinate, it gives how much the cost changes
            over one step of that coordinate, divided by the noise.
        size: How many numbers a derivative takes.
    """
    if not _may_be_flat(spread):
        # The shapes stay the same, so that any two fits can be stacked.
        unused = jnp.zeros((_NUM_TRIALS, point.size), point.dtype)
        return Trials(unused, unused, unused)
    trials = _plan(spread, point, minimum, space.bounds(), space.eps)
    return trials._replace(strays=_strays(spread, _changes(slopes, trials, size)))


@jax.jit
def _plan(
    spread: Spread,
    point: Array,
    minimum: Array,
    bounds: tuple[Array, Array],
    eps: float,
) -> Trials:
    random = np.random.default_rng(0).normal(size=(3, _NUM_TRIALS, point.size))
    by_rounding, along_flat, along_others = random.astype(point.dtype)
    along_flat[_NUM_TRIALS // 2 :] = _REPEAT_LENGTH * along_flat[: _NUM_TRIALS // 2]
    errors = spread.units * spread.noise * tangent_sizes(point)

    # Stay well within the error: a few roundings of a peak's centre, on an axis of Unix
    # times, may be more than its width.
    # `fmin` skips the NaN errors of a failed fit, which must not reach the model.
    jitter = jnp.fmin(_JITTER * eps * jnp.abs(point), errors / 10)
    starts = minimum[None] + jitter[None] * by_rounding

    # No step is exactly flat: it strays a little along the other axes. We subtract that
    # later, which leaves a small error. If a trial and its repeat shared that error, it
    # would pass for a real change, so each step gets a random stray of its own.
    weights = jnp.where(
        spread.is_flat[None], along_flat, along_others * spread.leaks[None]
    )
    tangents = matmul(weights, spread.axes.T) * errors[None]
    lower, upper = bounds
    starts = jnp.clip(starts, lower[None], upper[None])
    return Trials(starts, tangents, strays=jnp.zeros_like(tangents))


@jax.jit
def _strays(spread: Spread, changes_of_slopes: Array) -> Array:
    axes = jnp.where(spread.is_flat[None], 0, spread.axes)
    return matmul(matmul(changes_of_slopes * spread.units[None], axes), axes.T)


def _may_be_flat(spread: Spread) -> bool:
    return has_tracers(spread.is_flat) or bool(spread.is_flat.any())


def _changes(function: Callable[[Array], Array], trials: Trials, size: int) -> Array:
    """What each trial does to the results of a function."""

    def change(index: Array) -> Array:
        return jax.jvp(function, (trials.starts[index],), (trials.tangents[index],))[1]

    return for_each(change, np.arange(_NUM_TRIALS), size)


def find_drifts(
    function: Callable[[Array], Array], rows: Array, spread: Spread, trials: Trials
) -> Array:
    """Which results of a function really change along the flat axes.

    `rows` has their change by the step of each coordinate.
    """
    size = rows.shape[1]
    if not _may_be_flat(spread):
        return jnp.zeros(size, bool)
    return _is_repeated(_changes(function, trials, size), rows, spread, trials.strays)


@jax.jit
def _is_repeated(changes: Array, rows: Array, spread: Spread, strays: Array) -> Array:
    along_flat = changes / spread.noise - matmul(strays, rows * spread.units[:, None])
    first, repeat = jnp.split(along_flat.T, 2, axis=1)
    expected = _REPEAT_LENGTH * first
    return norm(repeat + expected) > _AGREEMENT * norm(repeat - expected)
