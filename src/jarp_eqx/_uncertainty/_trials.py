"""`Trials`: tell a change along a flat axis from rounding, by repeating it.

With Unix times in float32, `a * time + b` has a flat axis just as `a * b` has. But it
only looks flat: the slope that it hides is real, and widens the errors of other values.
That slope is smaller than the rounding of one decomposed matrix. So we take a few
random steps along the flat axes, and repeat each with other last digits. Rounding then
gives another change, and a real slope gives the same.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jarp_eqx._core._arrays import has_tracers
from jarp_eqx._uncertainty._coordinates import Coordinates, for_each, tangent_sizes
from jarp_eqx._uncertainty._spread import Spread, matmul, norm

_NUM_TRIALS = 16
# The second half of the trials repeats the first, with steps this much shorter.
_REPEAT_LENGTH = 0.7
# How far the starts lie apart, in roundings. Closer ones may round alike.
_JITTER = 10
# A change is real if trials and their repeats agree this much more than they differ.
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
        point: Where those were found.
        minimum: The bottom of the cost, which may be a little way from there.
        slopes: Gives the gradient of the cost at a point, in `spread.units`.
        size: How many numbers a derivative takes.
    """
    trials = _plan(spread, point, minimum, space.bounds(), space.eps)
    changes = _changes(slopes, spread, trials, point.size, size)
    return trials._replace(strays=_strays(spread, changes))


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

    # The last digits of a peak's centre may be more than its width, hence the limit.
    # `fmin` skips the NaN errors of a failed fit, which must not reach the model.
    jitter = jnp.fmin(_JITTER * eps * jnp.abs(point), errors / 10)
    starts = minimum[None] + jitter[None] * by_rounding

    # Each step strays on purpose, so that an error in undoing that differs too.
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
    return matmul(matmul(changes_of_slopes, axes), axes.T)


def _changes(
    function: Callable[[Array], Array],
    spread: Spread,
    trials: Trials,
    num_results: int,
    size: int,
) -> Array:
    """What each trial does to the results of a function, for a noise of one."""
    if not has_tracers(spread.is_flat) and not spread.is_flat.any():
        return jnp.zeros((_NUM_TRIALS, num_results), trials.starts.dtype)

    def change(index: Array) -> Array:
        return jax.jvp(function, (trials.starts[index],), (trials.tangents[index],))[1]

    return for_each(change, np.arange(_NUM_TRIALS), size) / spread.noise


def drifts(
    function: Callable[[Array], Array], rows: Array, spread: Spread, trials: Trials
) -> Array:
    """Which results of a function really change along the flat axes.

    `rows` has their change by the step of each coordinate.
    """
    size = rows.shape[1]
    changes = _changes(function, spread, trials, size, size)
    return _is_repeated(changes, rows, spread.units, trials.strays)


@jax.jit
def _is_repeated(changes: Array, rows: Array, units: Array, strays: Array) -> Array:
    along_flat = changes - matmul(strays, rows * units[:, None])
    first, repeat = jnp.split(along_flat.T, 2, axis=1)
    expected = _REPEAT_LENGTH * first
    return norm(repeat + expected) > _AGREEMENT * norm(repeat - expected)
