"""`uncertainty`: differentiate the cost of a fit at its optimum.

Nothing that calls the user's function is compiled here. A cache of programs would miss
that the data which it closes over have changed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

from jarp_eqx._fitting import _spread
from jarp_eqx._fitting._coordinates import (
    Coordinates,
    derivative,
    derivatives,
    for_each,
    tangent_sizes,
)
from jarp_eqx._fitting._result import Uncertainty, result_of
from jarp_eqx._fitting._spread import Room, Verdict
from jarp_eqx._fitting._trials import Trials, run_trials
from jarp_eqx._parameters._builder import Builder
from jarp_eqx._partition._arrays import has_tracers, is_complex
from jarp_eqx._paths._parts import shown
from jarp_eqx._text import described, short

_T = TypeVar("_T")

# A likelihood does not show how much data it has, so it is taken to have this much.
_LIKELIHOOD_SIZE = 2**13


class _Probe(NamedTuple):
    """What one step of one coordinate does.

    Attributes:
        slope: The first derivative of the cost, in units of the noise.
        curvature: Its second derivative.
        changes: The first derivative of the user's function.
    """

    slope: Array
    curvature: Array
    changes: Array


def uncertainty(
    build: Builder[_T],
    best: PyTree,
    /,
    *,
    residuals: Callable[[_T], PyTree] | None = None,
    nll: Callable[[_T], ArrayLike] | None = None,
    absolute_sigma: bool = False,
) -> Uncertainty[_T]:
    """Give the standard errors of a fit, in natural units, from exact derivatives.

    Any solver may have found the fit. For many fits, call this inside `jax.vmap`.
    The function is traced, so branch on a fitted value with `jnp.where`, not `if`.

    Args:
        build: The builder from [`parameters`][jarp_eqx.parameters]. It may have 5,000
            free and tied entries at most, which are real, and float32 or float64.
        best: The fitted `params`.
        residuals: A function of the model that gives the array, or tree of arrays,
            whose squares were summed. JAX must be able to differentiate it in forward
            mode. A complex residual counts as two real ones. A residual that is set to
            zero, as for missing data, does not count as a data point.
        nll: In place of `residuals`, a function of the model that gives the negative
            log-likelihood. That is the sum over the data, and not the mean.
        absolute_sigma: Whether the residuals are already divided by the true noise.
            Otherwise the noise is estimated from them, as in SciPy's `curve_fit`.

    Raises:
        ValueError: If the function or its derivative is not finite, or if there are too
            few residuals to estimate the noise. Under jit or vmap, a fit that is not
            finite gets NaN errors and has not converged, so that the others go on.

    Examples:
        >>> y = jnp.array([4.9, 5.3, 5.0, 4.8])
        >>> params, build = jarp.parameters({"mean": y.mean()})
        >>> jarp.uncertainty(build, params, residuals=lambda m: m["mean"] - y)
        name  value  stderr
        mean   5.00    0.11
        reduced χ²: 0.0467
    """
    if not isinstance(build, Builder):
        raise TypeError(
            "uncertainty takes the builder from jarp.parameters and then the fitted "
            f"params; got a {type(build).__name__} first."
        )
    function = nll if residuals is None else residuals
    if not callable(function) or not (residuals is None or nll is None):
        raise TypeError(
            "uncertainty takes exactly one of residuals= and nll=, each a function of "
            "the model."
        )
    if not isinstance(absolute_sigma, bool | np.bool_):
        raise TypeError(
            f"uncertainty: absolute_sigma is True or False; got {short(absolute_sigma)}"
            ". If you know the noise, divide the residuals by it and pass True."
        )
    space = Coordinates(build)
    point = space.point_of(best)
    resolution = space.resolution(best, point)
    if residuals is None:
        point, verdict, trials = _likelihood(space, point, resolution, function)
    else:
        point, verdict, trials = _least_squares(
            space, point, resolution, function, absolute_sigma
        )
    return result_of(space, best, point, verdict, trials)


def _least_squares(
    space: Coordinates,
    point: Array,
    resolution: Array,
    function: Callable[[PyTree], PyTree],
    absolute_sigma: bool,
) -> tuple[Array, Verdict, Trials]:
    def residuals(point: Array) -> Array:
        return _as_residuals(function(space.model(point)), space.dtype)

    values = residuals(point)
    _require_finite(values, lambda index: f"the residual at position {index}")
    if not absolute_sigma and values.size <= space.size:
        raise ValueError(
            f"uncertainty: {values.size} residuals cannot give both {space.size} free "
            "values and the noise. Divide them by their known noise and pass "
            "absolute_sigma=True, or hold some values fixed."
        )
    noise = 1.0
    if not absolute_sigma:
        noise = _spread.norm(values) / math.sqrt(values.size - space.size)

    def probe(point: Array, index: Array, steps: Array) -> _Probe:
        values, changes = derivative(residuals, point, index, steps)
        values, changes = values / noise, changes / noise
        return _Probe(jnp.sum(values * changes), jnp.sum(changes**2), changes)

    point = _onto_bounds(space, point, resolution, probe, values.size)
    steps = tangent_sizes(point)
    rows = derivatives(residuals, point, steps, values.size)
    _require_finite_derivatives(space, rows)
    if space.is_bounded.any():
        values = residuals(point)
    room = _room(space, point, resolution)
    verdict = _spread.of_residuals(
        rows, values, room, absolute_sigma=bool(absolute_sigma), eps=space.eps
    )
    spread = verdict.spread

    def slopes(point: Array) -> Array:
        return _spread.matmul(rows, residuals(point) / spread.noise)

    return point, verdict, run_trials(space, spread, point, point, slopes, values.size)


def _as_residuals(result: PyTree, dtype: np.dtype) -> Array:
    leaves = list(map(jnp.asarray, jax.tree.leaves(result)))
    if not leaves or (len(leaves) == 1 and not leaves[0].ndim):
        raise TypeError(
            "uncertainty: residuals= must give an array with an entry for each data "
            f"point, and not their sum of squares; got {described(result)}. For a "
            "negative log-likelihood, use nll=."
        )
    pieces = []
    for leaf in leaves:
        pieces += [leaf.real, leaf.imag] if is_complex(leaf.dtype) else [leaf]
    return jnp.concatenate([piece.astype(dtype).ravel() for piece in pieces])


def _likelihood(
    space: Coordinates,
    point: Array,
    resolution: Array,
    function: Callable[[PyTree], Any],
) -> tuple[Array, Verdict, Trials]:
    def cost(point: Array) -> Array:
        value = jnp.asarray(function(space.model(point)))
        if value.ndim or not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(
                "uncertainty: nll= must give one real number, the sum over the data; "
                f"got {described(value)}."
            )
        return value.astype(space.dtype)

    def probe(point: Array, index: Array, steps: Array) -> _Probe:
        gradient, changes = derivative(gradient_of, point, index, steps)
        slope = gradient[index] * steps[index]
        return _Probe(slope, changes[index] * steps[index], slope)

    value, gradient_of = cost(point), jax.grad(cost)
    _require_finite(value, lambda _: "the negative log-likelihood")
    point = _onto_bounds(space, point, resolution, probe, _LIKELIHOOD_SIZE)
    steps, room = tangent_sizes(point), _room(space, point, resolution)
    rows = derivatives(gradient_of, point, steps, _LIKELIHOOD_SIZE)
    _require_finite_derivatives(space, rows)
    gradient = jnp.where(jnp.isfinite(value), gradient_of(point), jnp.nan)
    hessian = _spread.decompose_hessian(
        rows, gradient, steps, room, space.is_transformed, eps=space.eps
    )
    minimum = jnp.clip(point + hessian.newton_step(), *space.bounds())
    rows = derivatives(gradient_of, minimum, steps, _LIKELIHOOD_SIZE)
    verdict = _spread.of_hessian(hessian, rows, steps)

    def slopes(point: Array) -> Array:
        return gradient_of(point) * steps

    trials = run_trials(space, verdict.spread, point, minimum, slopes, _LIKELIHOOD_SIZE)
    return point, verdict, trials


def _room(space: Coordinates, point: Array, resolution: Array) -> Room:
    (lower, upper), steps = space.edges(point), tangent_sizes(point)
    return Room((point - lower) / steps, (upper - point) / steps, resolution / steps)


def _onto_bounds(
    space: Coordinates,
    point: Array,
    resolution: Array,
    probe: Callable[[Array, Array, Array], _Probe],
    size: int,
) -> Array:
    """Put the values that are pressed against a bound exactly onto it.

    A solver leaves the height of a peak at 1e-6, and only at 0 does it show that the
    peak has no centre or width. Those two have so little effect that they may seem to
    be pressed as well. They stay, since their derivatives differ at their bounds.

    The function is called at a bound only for a value that seems to be pressed against
    it. A model that holds a solver may well raise an error there.

    Args:
        space: The coordinates.
        point: The fit.
        resolution: The rounding of each coordinate.
        probe: Takes a point, the index of a coordinate, and the steps.
        size: How many numbers a derivative takes.
    """
    if not (indices := np.flatnonzero(space.is_bounded)).size:
        return point
    (lower, upper), steps = space.bounds(), tangent_sizes(point)

    def place(index: Array) -> Array:
        (slope, curvature, changes), here = probe(point, index, steps), point[index]
        bound = jnp.where(slope > 0, lower[index], upper[index])
        gap = jnp.maximum(jnp.abs(bound - here) - resolution[index], 0) / steps[index]
        seems_pressed = _spread.is_pressed(jnp.abs(slope), curvature * gap, gap)
        target = jnp.where(seems_pressed, bound, here)
        there = probe(point.at[index].set(target), index, steps)
        relief = jnp.sign(slope) * (slope - there.slope)
        is_pressed = _spread.is_pressed(jnp.abs(slope), relief, gap)
        is_straight = jnp.abs(there.changes - changes) <= jnp.abs(changes).max() / 4
        return jnp.where(is_pressed & is_straight.all(), target, here)

    return point.at[indices].set(for_each(place, indices, size))


def _require_finite(values: Array, name_of: Callable[[int], str]) -> None:
    if has_tracers(values):
        return
    host = np.ravel(np.asarray(values))
    if not np.isfinite(host).all():
        index = int(np.isfinite(host).argmin())
        raise ValueError(
            f"uncertainty: {name_of(index)} is {host[index]} at `best`. See whether "
            "the solver has diverged. For missing data, make the residual 0 with "
            "jnp.where."
        )


def _require_finite_derivatives(space: Coordinates, rows: Array) -> None:
    is_finite = jnp.isfinite(rows).all(axis=1)
    if has_tracers(is_finite) or (is_finite := np.asarray(is_finite)).all():
        return
    path = space.path_at(int(is_finite.argmin()))
    raise ValueError(
        f"uncertainty: the derivative by {shown(path)} is not finite at `best`. Look "
        "for a square root or a logarithm at zero, or a NaN in the data that jnp.where "
        "hides. For extreme sizes, enable 64-bit types."
    )
