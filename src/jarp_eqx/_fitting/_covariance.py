"""From the derivatives of a cost to its covariance, its Newton step and its errors.

The same lines run on NumPy outside jit, in float64, and on `jax.numpy` under it. Each
coordinate is scaled to a curvature of one, and nothing in natural units is ever
squared. That is what keeps float32 accurate.
"""

import math
from collections.abc import Callable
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
# Below these multiples of the rounding, a direction counts as flat.
_FLAT_SINGULAR_VALUE = 30
_FLAT_EIGENVALUE = 0.1
# The error of a decomposed matrix, in multiples of one rounding.
_DECOMPOSITION_ERROR = 3
# How many residuals one QR decomposition takes.
_BLOCK = 1024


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

    def grain(self, units: Array, counts: Array) -> Array:
        """How far rounding may move the coordinates that count, in these units."""
        errors = self.eps / 2 * abs(self.point) / or_one(units)
        return norm(
            namespace(units).where(counts & (self.lower < self.upper), errors, 0)
        )

    def gaps(self, slopes: Array) -> Array:
        """The distance to the bound that each slope leads to, less the rounding."""
        xp = namespace(slopes)
        gaps = xp.where(slopes > 0, self.point - self.lower, self.upper - self.point)
        return xp.maximum(gaps - self.resolution, 0)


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
        is_coarse: Whether it could not place them as well as the data do.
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


def _is_active(at: Position, slopes: Array, gaps: Array, curvatures: Array) -> Array:
    """Which coordinates the cost presses against a bound that is as good as reached.

    Slopes and gaps are in standard errors. Equal bounds hold a coordinate in place.
    """
    push, relief = abs(slopes), curvatures * gaps
    is_near = (relief * gaps <= NEAR**2) & (push * gaps <= _MAX_FALL)
    return ((push > 0) & (push >= relief) & is_near) | (at.lower == at.upper)


def _at_bound(at: Position, is_active: Array) -> tuple[Array, Array]:
    """Which coordinates have reached a bound, and their distance from it."""
    xp = namespace(is_active)
    gaps = xp.minimum(at.point - at.lower, at.upper - at.point)
    # A value with a huge error is near both of its bounds, but is not at either.
    is_to_one_side = gaps <= (at.upper - at.lower) / 10
    at_bound = (is_active & is_to_one_side) | (gaps <= at.resolution)
    return at_bound, xp.where(at_bound, gaps, 0)


def _active_bounds(at: Position, slopes: Array, is_active: Array) -> Array:
    xp = namespace(slopes)
    return xp.where(is_active, xp.where(slopes > 0, at.lower, at.upper), math.nan)


def _if_any(flags: Array, at: Position, compute: Callable[[], Any], other: Any) -> Any:
    """`compute()`, or else `other` if no flag is set, where that is known now."""
    is_needed = flags.any() if namespace(flags) is np else at.is_constrained
    return compute() if is_needed else other


def _hidden_axes(is_flat: Array, is_left_out: Array) -> Array:
    """The flat axes, unless the coordinates that were left out explain them all."""
    return is_flat & (is_flat.sum() > is_left_out.sum())


# Least squares


def triangle_of(matrix: Array) -> Array:
    """The square `R` of a QR decomposition.

    A tall matrix is reduced in blocks. The rounding of one long sum would grow with the
    number of residuals, and make a flat direction look curved.
    """
    xp, (height, width) = namespace(matrix), matrix.shape
    num_blocks = math.ceil(height / max(_BLOCK, 16 * width))
    block = max(math.ceil(height / num_blocks), width)
    padded = xp.pad(matrix, [(0, num_blocks * block - height), (0, 0)])
    triangles = xp.linalg.qr(padded.reshape(num_blocks, block, width), mode="r")
    return (
        triangles[0] if num_blocks == 1 else triangle_of(triangles.reshape(-1, width))
    )


def of_residuals(
    at: Position, residuals: Array, rows: Array, count: Array, absolute_sigma: bool
) -> Analysis:
    """Analyse a sum of squares.

    Args:
        at: The position.
        residuals: The residuals there.
        rows: Their change by the step of each coordinate.
        count: How many of them are data.
        absolute_sigma: Whether their noise is known to be one.
    """
    xp = namespace(rows)
    both = xp.concatenate([rows, residuals[None]])
    largest, is_finite = abs(both).max(axis=1), xp.isfinite(both).all()

    # A QR decomposition shrinks the Jacobian and the residuals to a small triangle.
    # Forming JᵀJ instead would lose half of the digits.
    triangle = triangle_of(xp.where(is_finite, both / or_one(largest)[:, None], 0).T)
    lengths = (triangle**2).sum(axis=0) ** 0.5
    triangle, lengths = triangle / or_one(lengths)[None], lengths * largest
    jacobian, misfit, total = triangle[:-1, :-1], triangle[:-1, -1], lengths[-1]
    is_idle = lengths[:-1] == 0
    units = xp.where(is_idle, 0, at.steps / or_one(lengths[:-1]))

    def decompose(matrix: Array) -> tuple[Array, Array, Array, Array]:
        left, singular, right = xp.linalg.svd(matrix)
        rounding = at.eps * xp.maximum(singular[0], 1)
        is_flat = singular < _FLAT_SINGULAR_VALUE * rounding
        singular = xp.where(is_flat, _DECOMPOSITION_ERROR * rounding, singular)
        along_axes = xp.where(is_flat, 0, -total * matmul(misfit, left))
        return right.T / singular[None], is_flat, along_axes, rounding

    whole = axes, is_flat, _, _ = decompose(jacobian)
    dof = count - (~is_flat).sum(dtype=count.dtype)
    scatter = xp.where(dof > 0, total / dof.astype(total.dtype) ** 0.5, math.nan)
    # The rounding of the values is noise too, and may be more than the scatter shows.
    grain = at.grain(units, ~is_idle)
    noise = 1 if absolute_sigma else xp.maximum(scatter, grain)
    noise = xp.where(is_finite, noise, math.nan).astype(total.dtype)

    slopes = matmul(misfit, jacobian) * (total / or_one(noise))
    errors = or_one(units) * or_one(noise)
    is_active = _is_active(at, slopes, at.gaps(slopes) / errors, 1)
    free_axes, _, along_axes, _ = _if_any(
        is_active, at, lambda: decompose(xp.where(is_active[None], 0, jacobian)), whole
    )
    is_moving = ~(is_active | is_idle)
    rounding = norm(xp.where(is_moving, at.resolution / or_one(units), 0))
    excess = xp.maximum(norm(along_axes) - rounding, 0)
    is_coarse = grain > (1 if absolute_sigma else scatter)

    is_hidden = _hidden_axes(is_flat, is_idle)
    covariance = Covariance(
        units,
        xp.where((is_flat & ~is_hidden)[None], 0, axes),
        is_hidden,
        xp.ones_like(units),
        noise,
        is_idle,
        xp.zeros_like(is_idle),
        *_at_bound(at, is_active),
    )
    return Analysis(
        covariance,
        cost=xp.where(is_finite, total**2, math.nan),
        dof=dof,
        newton_step=xp.where(is_moving, units * matmul(free_axes, along_axes), 0),
        distance=xp.where(noise == 0, 0, excess / noise),
        is_resolved=grain <= noise,
        is_coarse=is_coarse,
        active_bounds=_active_bounds(at, slopes, is_active),
    )


# Likelihoods

# Takes a point and directions as rows, and gives the gradient's change along each.
HessianAlong = Callable[[Array, Array], Array]


class _Eigen(NamedTuple):
    """Directions that a Hessian does not couple, as columns, and its curvatures."""

    directions: Array
    curvatures: Array
    is_finite: Array


def _eigen(matrix: Array, basis: Array) -> _Eigen:
    """Decompose a Hessian that was measured along the columns of `basis`."""
    xp = namespace(matrix)
    is_finite = xp.isfinite(matrix).all()
    values, vectors = xp.linalg.eigh(xp.where(is_finite, (matrix + matrix.T) / 2, 0))
    directions = matmul(basis, vectors)
    lengths = norm(directions.T)
    return _Eigen(directions / lengths[None], values / lengths**2, is_finite)


def of_likelihood(
    at: Position,
    cost: Array,
    gradient: Array,
    rows: Array,
    hessian_along: HessianAlong,
    is_transformed: np.ndarray,
) -> Analysis:
    """Analyse a negative log-likelihood.

    Args:
        at: The position.
        cost: The value there.
        gradient: Its gradient.
        rows: The change of the gradient by the step of each coordinate.
        hessian_along: Measures the Hessian again.
        is_transformed: Which coordinates are the parameters of a transform.
    """
    xp, floor = namespace(rows), _FLAT_EIGENVALUE * at.eps
    diagonal = xp.diagonal(rows)
    is_idle = (rows == 0).all(axis=1) & (gradient == 0)
    # Without a curvature, a coordinate is measured by its slope.
    by_slope = xp.where(gradient == 0, at.steps, 1 / abs(gradient))
    units = xp.where(diagonal == 0, by_slope, at.steps**0.5 / abs(diagonal) ** 0.5)
    hessian = rows * units[None] * (units / at.steps)[:, None]

    slopes = gradient * units
    gaps = at.gaps(slopes) / units
    # A transform flattens out toward its end. That curvature is none of the cost's.
    own_curvatures = xp.sign(diagonal) - xp.where(
        is_transformed, abs(slopes) / or_one(gaps), 0
    )
    is_active = _is_active(at, slopes, gaps, own_curvatures)

    def measure(point: Array, basis: Array, is_out: Array) -> Array:
        tangents = xp.where(is_out[None], 0, basis.T * units[None])
        return matmul(hessian_along(point, tangents), tangents.T)

    def decompose(is_held: Array) -> _Eigen:
        is_out = is_held | is_idle
        matrix = xp.where(is_out[None] | is_out[:, None], 0, hessian)
        first = _eigen(matrix, xp.eye(len(units), dtype=units.dtype))
        # Rounding blurs the small eigenvalues. Along their own eigenvectors they are
        # no longer the difference of large numbers, so they are measured again there.
        # Each direction is stretched only halfway to a curvature of one, since equal
        # curvatures would let the second decomposition mix the directions.
        stretch = xp.maximum(abs(first.curvatures), floor) ** -0.25
        basis = first.directions * stretch[None]
        return _eigen(measure(at.point, basis, is_out), basis)

    free = decompose(is_active)
    is_moving = ~(is_active | is_idle)
    widths = xp.maximum(abs(free.curvatures), floor) ** -0.5
    along_axes = -matmul(xp.where(is_moving, slopes, 0), free.directions) * widths
    rounding = norm(xp.where(is_moving & (diagonal != 0), at.resolution / units, 0))
    distance = xp.maximum(norm(along_axes) - rounding, 0)

    def step_along(is_used: Array) -> Array:
        in_units = matmul(free.directions, xp.where(is_used, along_axes * widths, 0))
        return xp.where(is_moving, in_units * units, 0)

    # Along a curved valley, as for `a * b`, the curvature is zero only at the very
    # bottom, and grows with the distance from there. So a direction is also flat if
    # its curvature does not survive the rest of the way, or a rounding of the point.
    # A step that short would be lost, so we take a longer one and scale its effect.
    is_curved = free.curvatures > floor
    length = norm(xp.where(is_curved, along_axes, 0))
    longer = xp.maximum(xp.minimum(300 * rounding, 3 * NEAR), length)
    share = xp.minimum(xp.maximum(length, rounding) / or_one(longer), 1)
    step = xp.where(
        distance <= NEAR, longer / or_one(length) * step_along(is_curved), 0
    )
    further = xp.clip(at.point + step, at.lower, at.upper)

    def flatness(eigen: _Eigen, is_held: Array) -> tuple[Array, Array]:
        """Which directions are flat, and how uncertain each curvature is."""
        later = xp.diagonal(measure(further, eigen.directions, is_held | is_idle))
        change, size = share * abs(later - eigen.curvatures), abs(eigen.curvatures)
        return (size <= floor) | (change > size / 2), at.eps + xp.nan_to_num(change)

    def is_convex(eigen: _Eigen, is_flat: Array) -> Array:
        return eigen.is_finite & (is_flat | (eigen.curvatures > 0)).all()

    is_flat, error = flatness(free, is_active)
    is_minimum = is_convex(free, is_flat) & xp.isfinite(cost) & xp.isfinite(distance)
    newton_step = step_along(~is_flat)
    all_held = free, is_flat, error, is_active

    def release() -> tuple[_Eigen, Array, Array, Array]:
        """Hold only the active coordinates along which the cost curves downward."""
        resolved = xp.where(is_flat[None], 0, free.directions * widths[None])
        coupling = matmul(xp.where(is_moving[None], hessian, 0), resolved)
        remaining = xp.diagonal(hessian) - (coupling**2).sum(axis=1)
        is_held = is_active & (is_transformed | ~(remaining > -100 * at.eps))
        is_held |= is_active & (diagonal == 0)
        eigen = decompose(is_held)
        some_held = eigen, *flatness(eigen, is_held), is_held
        may_release = is_convex(*some_held[:2])
        return jax.tree.map(
            lambda a, b: xp.where(may_release, a, b), some_held, all_held
        )

    eigen, is_flat, error, is_held = _if_any(is_active, at, release, all_held)
    is_hidden = _hidden_axes(is_flat, is_idle | is_held)
    widths = xp.maximum(abs(eigen.curvatures), floor) ** -0.5
    flat_lengths = xp.where(is_hidden, 1 / (_DECOMPOSITION_ERROR * error), 0)
    covariance = Covariance(
        xp.where(is_idle | is_held, 0, units),
        eigen.directions * xp.where(is_flat, flat_lengths, widths)[None],
        is_hidden,
        widths,
        xp.where(is_minimum, 1, math.nan).astype(units.dtype),
        is_idle,
        is_held,
        *_at_bound(at, is_active),
    )
    distance = xp.where(is_minimum, distance, math.nan)
    active_bounds = _active_bounds(at, slopes, is_active)
    is_coarse = at.grain(units, ~is_idle & (diagonal != 0)) > 1
    return Analysis(
        covariance,
        cost,
        None,
        newton_step,
        distance,
        ~is_coarse,
        is_coarse,
        active_bounds,
    )


# Errors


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
