"""What the derivatives of a cost say about a point, and the errors that follow.

Here, and in `_least_squares.py` and `_likelihood.py`, the same lines run on NumPy
outside jit, in float64, and on `jax.numpy` under it. Each coordinate is scaled to a
curvature of one, and nothing in natural units is ever squared. That is what keeps
float32 accurate.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# NumPy's or JAX's. The two have too little in common for a type checker.
Array = Any

# A distance, in standard errors, that is as good as none.
NEAR = 0.1
# How much the cost may still fall on the way to a bound that counts as reached.
_MAX_FALL = 0.5
# The error of a decomposed matrix, in multiples of one rounding.
DECOMPOSITION_ERROR = 3


def namespace(*arrays: object) -> Any:
    return jnp if any(isinstance(x, jax.Array) for x in arrays) else np


def matmul(a: Array, b: Array) -> Array:
    """A product in full precision, which is not an accelerator's default."""
    return a @ b if namespace(a, b) is np else jnp.matmul(a, b, precision="highest")


def or_one(size: Array) -> Array:
    return namespace(size).where(size > 0, size, 1)


def norm(x: Array) -> Array:
    """The length along the last axis, where the squares might not fit the dtype."""
    largest = or_one(abs(x).max(axis=-1, keepdims=True, initial=0))
    return largest[..., 0] * ((x / largest) ** 2).sum(axis=-1) ** 0.5


class Position(NamedTuple):
    """Where each coordinate stands, in natural units.

    Attributes:
        point: Its value.
        lower: Its lower bound, or where its transform runs out.
        upper: The same above.
        resolution: The distance that is mere rounding.
        steps: The size of the step by which it was differentiated.
        eps: The relative rounding of the derivatives.
        is_constrained: Whether any coordinate has a bound or a transform at all.
    """

    point: Array
    lower: Array
    upper: Array
    resolution: Array
    steps: Array
    eps: float
    is_constrained: bool

    def grain(self, units: Array, has_effect: Array) -> Array:
        """How far rounding may move the free coordinates with an effect, in `units`."""
        errors = self.eps / 2 * abs(self.point) / or_one(units)
        is_included = has_effect & (self.lower < self.upper)
        return norm(namespace(units).where(is_included, errors, 0))

    def gaps(self, slopes: Array) -> Array:
        """The distance to the bound that each slope leads to, less the rounding."""
        xp = namespace(slopes)
        gaps = xp.where(slopes > 0, self.point - self.lower, self.upper - self.point)
        return xp.maximum(gaps - self.resolution, 0)

    def is_active(self, slopes: Array, gaps: Array, curvatures: Array) -> Array:
        """Which coordinates the cost presses against a bound, as good as reached.

        Slopes and gaps are in standard errors. Equal bounds hold a coordinate in place.
        """
        push, curved = abs(slopes), curvatures * gaps
        is_near = (curved * gaps <= NEAR**2) & (push * gaps <= _MAX_FALL)
        return ((push > 0) & (push >= curved) & is_near) | (self.lower == self.upper)

    def may_have(self, is_active: Array) -> bool:
        """False where it is known now that no bound is active."""
        return is_active.any() if namespace(is_active) is np else self.is_constrained

    def active_bounds(self, slopes: Array, is_active: Array) -> Array:
        xp = namespace(slopes)
        return xp.where(
            is_active, xp.where(slopes > 0, self.lower, self.upper), math.nan
        )

    def at_bound(self, is_active: Array) -> tuple[Array, Array]:
        """Which coordinates have reached a bound, and their distance from it."""
        xp = namespace(is_active)
        gaps = xp.minimum(self.point - self.lower, self.upper - self.point)
        # A value with a huge error is near both of its bounds, but is not at either.
        is_to_one_side = gaps <= (self.upper - self.lower) / 10
        at_bound = (is_active & is_to_one_side) | (gaps <= self.resolution)
        return at_bound, xp.where(at_bound, gaps, 0)


class Covariance(NamedTuple):
    """The covariance of the coordinates, as its principal axes.

    Attributes:
        units: The error of each coordinate if the others were known, for a noise of
            one. It is 0 for a coordinate that is idle or held.
        axes: The axes as columns, in those units, each as long as its error. A flat
            axis has no finite error. Its length is one over the error of the matrix.
        is_flat: The axes along which the cost does not change, to within rounding.
        mixing: The most of each other axis that rounding can mix into a flat one.
        noise: What multiplies every error. It is NaN if there are no errors to give.
        is_idle: The coordinates that have no effect at all.
        is_held: The coordinates that the covariance leaves out, at their bounds.
        at_bound: The coordinates that have reached a bound.
        gaps: How far those still are from it.
    """

    units: Array
    axes: Array
    is_flat: Array
    mixing: Array
    noise: Array
    is_idle: Array
    is_held: Array
    at_bound: Array
    gaps: Array


class Analysis(NamedTuple):
    """What the derivatives at a point say.

    Attributes:
        covariance: The covariance, should this be the minimum.
        cost: The sum of squares, or the negative log-likelihood.
        dof: The degrees of freedom of the residuals.
        newton_step: The way to the minimum, with the active bounds held.
        distance: The length of that step in standard errors, less the rounding. It is
            NaN where there is no minimum to step to.
        is_resolved: Whether the dtype can place the coordinates to within their errors.
        is_coarse: Whether the dtype's rounding is more than the noise of the data. If
            that noise is estimated, the errors are widened, and so are resolved.
        active_bounds: The bound that each coordinate is pressed against, or else NaN.
    """

    covariance: Covariance
    cost: Array
    dof: Array | None
    newton_step: Array
    distance: Array
    is_resolved: Array
    is_coarse: Array
    active_bounds: Array

    @property
    def converged(self) -> Array:
        return (self.distance <= NEAR) & self.is_resolved


def hidden_axes(is_flat: Array, is_left_out: Array) -> Array:
    """The flat axes, unless the coordinates that were left out explain them all."""
    return is_flat & (is_flat.sum() > is_left_out.sum())


class Errors(NamedTuple):
    """The errors of some quantities that depend on the coordinates.

    Attributes:
        stderr: The standard errors.
        at_bound: Which quantities are set by coordinates that are at a bound.
        is_entangled: Which of them change along a flat axis.
        directions: Unit vectors, whose dot products are the correlations.
    """

    stderr: Array
    at_bound: Array
    is_entangled: Array
    directions: Array

    def correlation(self) -> Array:
        xp = namespace(self.stderr)
        known = xp.where(xp.isfinite(self.stderr)[:, None], self.directions, math.nan)
        return xp.clip(matmul(known, known.T), -1, 1)


def propagate(covariance: Covariance, rows: Array, steps: Array, eps: float) -> Errors:
    """Give the errors of quantities that change by `rows` at each coordinate's step."""
    xp, noise = namespace(rows, covariance.units), covariance.noise
    changes = rows.T * (covariance.units / steps)[None]
    sizes = or_one(abs(changes).max(axis=1))
    along_axes = matmul(changes / sizes[:, None], covariance.axes)
    resolved = xp.where(covariance.is_flat[None], 0, along_axes)
    lengths = norm(resolved)

    def depends_on(coordinates: Array) -> Array:
        return ((rows != 0) & coordinates[:, None]).any(axis=0)

    # A flat axis has no finite error, so any change along it counts, however slight,
    # unless rounding explains it.
    by_rounding = norm(resolved * covariance.mixing[None])
    is_entangled = norm(along_axes - resolved) > by_rounding
    is_undetermined = is_entangled | depends_on(covariance.is_idle)
    if eps > np.finfo(float).eps:
        # In float32 a flat axis may hide a real slope, which would widen any error.
        is_undetermined |= covariance.is_flat.any() & (changes != 0).any(axis=1)

    # A quantity is at a bound if the rest of the way there outweighs all else.
    to_bound = matmul(covariance.gaps / steps, abs(rows))
    by_others = norm(xp.where(covariance.at_bound[None], 0, changes)) * noise
    at_bound = depends_on(covariance.at_bound) & ~(to_bound < by_others)

    stderr = sizes * lengths * noise
    stderr = xp.where(is_undetermined & ~xp.isnan(stderr), math.inf, stderr)
    # A held coordinate has no error to add, unless it is on its bound and others count.
    is_unknown = at_bound & depends_on(covariance.is_held)
    is_unknown |= depends_on(covariance.is_held & ~covariance.at_bound)
    stderr = xp.where(is_unknown, math.nan, stderr)
    return Errors(stderr, at_bound, is_entangled, resolved / lengths[:, None])
