"""`Spread`: how far the data let a fit move in each direction.

Everything here is scaled so that each coordinate has a curvature of one, and nothing in
natural units is ever squared. That is what keeps float32 accurate.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

# A distance, in standard errors, that is as good as none.
_NEAR = 0.1
# How much the cost may still fall on the way to a bound, in units of the noise.
_MAX_FALL = 0.5
# Below these multiples of the rounding, a direction counts as flat.
_FLAT_SINGULAR_VALUE = 30
_FLAT_EIGENVALUE = 100
# The rounding error of a decomposed matrix, in multiples of one rounding.
_LEAK = 3
# How many residuals one QR decomposition takes.
_BLOCK = 1024

matmul = functools.partial(jnp.matmul, precision="highest")


def norm(x: Array) -> Array:
    """The length along the last axis, where the squares might not fit the dtype."""
    largest = _or_one(jnp.abs(x).max(axis=-1, keepdims=True, initial=0))
    return largest[..., 0] * jnp.linalg.norm(x / largest, axis=-1)


def _or_one(size: Array) -> Array:
    return jnp.where(size > 0, size, 1)


def is_pressed(push: Array, relief: Array, distance: Array) -> Array:
    """Whether the cost pushes a value against a bound that it has as good as reached.

    Args:
        push: The slope of the cost toward the bound, in units of the noise.
        relief: How much less that slope is at the bound.
        distance: The way to the bound, which is infinite if there is none.
    """
    is_near = (relief * distance <= _NEAR**2) & (push * distance <= _MAX_FALL)
    return (push > 0) & (push >= relief) & is_near


class Room(NamedTuple):
    """How far each coordinate can go, in steps of `tangent_sizes`.

    Attributes:
        below: The distance to its lower bound.
        above: The distance to its upper bound.
        resolution: The distance that is mere rounding.
    """

    below: Array
    above: Array
    resolution: Array

    def downhill(self, slope: Array) -> Array:
        """The distance to the bound that a slope leads to, less the rounding."""
        distance = jnp.where(slope > 0, self.below, self.above)
        return jnp.maximum(distance - self.resolution, 0)


class Spread(NamedTuple):
    """A square root of the covariance of the coordinates.

    Attributes:
        units: The error of each coordinate, in steps, if the others were known and the
            noise were one. It is 0 for a coordinate that is held at a bound.
        axes: The principal axes as columns, in those units, each as long as its error.
            A flat axis has no finite error, so its length is a scale for `leaks`: one
            over the rounding error of the decomposed matrix.
        is_flat: The axes along which the cost does not change, to within rounding.
        leaks: Rounding mixes a little of each axis into the flat ones. This is the
            most that it can mix in, as a multiple of that axis.
        noise: What multiplies every error. It is NaN if there are no errors to give.
        is_held: The coordinates that are pressed against a bound.
        gaps: How far those still are from it, in steps.
    """

    units: Array
    axes: Array
    is_flat: Array
    leaks: Array
    noise: Array
    is_held: Array
    gaps: Array


class Verdict(NamedTuple):
    spread: Spread
    converged: Array
    reduced_chi2: Array


def _triangle(matrix: Array) -> Array:
    """The square `R` of a QR decomposition.

    A tall matrix is reduced in blocks. The rounding of one long sum would grow with the
    number of residuals, and make a flat direction look curved.
    """
    height, width = matrix.shape
    num_blocks = math.ceil(height / max(_BLOCK, 16 * width))
    block = max(math.ceil(height / num_blocks), width)
    padded = jnp.pad(matrix, [(0, num_blocks * block - height), (0, 0)])
    triangles = jnp.linalg.qr(padded.reshape(num_blocks, block, width), mode="r")
    return triangles[0] if num_blocks == 1 else _triangle(triangles.reshape(-1, width))


@functools.partial(jax.jit, static_argnames=("absolute_sigma", "eps"))
def of_residuals(
    rows: Array, residuals: Array, room: Room, *, absolute_sigma: bool, eps: float
) -> Verdict:
    """Judge a least-squares fit, from the rows of its transposed Jacobian."""
    num_free = len(rows)
    # The rows are reduced before they are joined, which saves a copy of them.
    largest = jnp.append(jnp.abs(rows).max(axis=1), jnp.abs(residuals).max())
    is_finite = jnp.isfinite(rows).all() & jnp.isfinite(residuals).all()
    # A residual that is zero and has no derivative is padding, and not a data point.
    num_data = jnp.sum((residuals != 0) | (rows != 0).any(axis=0))

    # A QR decomposition shrinks the Jacobian and the residuals to a small triangle.
    both = jnp.concatenate([rows, residuals[None]])
    both = jnp.where(is_finite, both / _or_one(largest)[:, None], 0)
    triangle = _triangle(both.T)
    lengths = jnp.linalg.norm(triangle, axis=0)
    triangle = triangle / _or_one(lengths)[None]
    jacobian, misfit = triangle[:-1, :-1], triangle[:-1, -1]
    units, total_misfit = 1 / _or_one(lengths * largest)[:-1], (lengths * largest)[-1]

    def noise_with(rank: Array | int) -> Array:
        freedom = (num_data - rank).astype(rows.dtype)
        return jnp.where(freedom > 0, total_misfit / jnp.sqrt(freedom), jnp.nan)

    noise = 1.0 if absolute_sigma else _or_one(noise_with(num_free))
    slopes = matmul(misfit, jacobian) * (total_misfit / noise)
    gaps = room.downhill(slopes)
    distances = gaps / units / noise
    is_held = is_pressed(jnp.abs(slopes), distances, distances)

    left, singular, right = jnp.linalg.svd(jnp.where(is_held[None], 0, jacobian))
    grain = eps * jnp.maximum(singular[0], 1)
    is_flat = singular < _FLAT_SINGULAR_VALUE * grain
    scatter = jnp.where(is_finite, noise_with(jnp.sum(~is_flat)), jnp.nan)
    noise = jnp.where(is_finite, 1, scatter) if absolute_sigma else scatter

    newton_step = norm(jnp.where(is_flat, 0, matmul(misfit, left))) * total_misfit
    rounding = norm(
        jnp.where(is_held | (lengths[:-1] == 0), 0, room.resolution / units)
    )
    spread = Spread(
        jnp.where(is_held, 0, units),
        right.T / jnp.where(is_flat, _LEAK * grain, singular)[None],
        is_flat,
        jnp.ones_like(singular),
        noise,
        is_held,
        jnp.where(is_held, gaps, 0),
    )
    return Verdict(spread, newton_step <= _NEAR * noise + rounding, scatter**2)


class Hessian(NamedTuple):
    """A likelihood's Hessian at a point, scaled and decomposed.

    Attributes:
        scales: The square roots of its diagonal, in natural units.
        values: The eigenvalues of the scaled matrix, without the held coordinates.
        vectors: Its eigenvectors, as columns.
        floor: The size of an eigenvalue that is mere rounding.
        slopes: The gradient along each eigenvector.
        is_held: The coordinates that are pressed against a bound.
        gaps: How far those still are from it, in steps.
        is_finite: Whether all the derivatives are.
        rounding: The distance, in standard errors, that a solver cannot resolve.
    """

    scales: Array
    values: Array
    vectors: Array
    floor: Array
    slopes: Array
    is_held: Array
    gaps: Array
    is_finite: Array
    rounding: Array

    @property
    def curvatures(self) -> Array:
        return jnp.maximum(jnp.abs(self.values), self.floor)

    @property
    def is_stationary(self) -> Array:
        return norm(self.slopes / jnp.sqrt(self.curvatures)) <= _NEAR + self.rounding

    def newton_step(self) -> Array:
        """The step to the minimum, in natural units, or zero if that is far away."""
        moves = self.is_stationary & (self.values > self.floor)
        along_axes = jnp.where(moves, -self.slopes / self.curvatures, 0)
        return jnp.where(
            self.is_held, 0, matmul(self.vectors, along_axes) / self.scales
        )


def _scaled(rows: Array, steps: Array, scales: Array, is_held: Array) -> Array:
    matrix = rows / scales[None] / (scales * steps)[:, None]
    return jnp.where(is_held[None] | is_held[:, None], 0, (matrix + matrix.T) / 2)


@functools.partial(jax.jit, static_argnames="eps")
def decompose_hessian(
    rows: Array,
    gradient: Array,
    steps: Array,
    room: Room,
    is_transformed: Array,
    *,
    eps: float,
) -> Hessian:
    """`rows` has the change of the gradient by the step of each coordinate."""
    diagonal = jnp.diagonal(rows)
    scales = jnp.where(
        diagonal == 0, 1 / steps, jnp.sqrt(jnp.abs(diagonal)) / jnp.sqrt(steps)
    )
    slopes, gaps = gradient / scales, room.downhill(gradient)
    distances = gaps * (scales * steps)
    # A transform flattens out toward its end. That curvature is none of the cost's.
    relief = jnp.sign(diagonal) * distances - jnp.where(
        is_transformed, jnp.abs(slopes), 0
    )
    is_held = is_pressed(jnp.abs(slopes), relief, distances)

    matrix = _scaled(rows, steps, scales, is_held)
    is_finite = jnp.isfinite(matrix).all() & jnp.isfinite(gradient).all()
    values, vectors = jnp.linalg.eigh(jnp.where(is_finite, matrix, 0))
    floor = _FLAT_EIGENVALUE * eps * jnp.maximum(jnp.abs(values).max(), 1)
    slopes = matmul(jnp.where(is_held, 0, slopes), vectors)
    gaps = jnp.where(is_held, gaps, 0)
    rounding = norm(
        jnp.where(is_held | (diagonal == 0), 0, room.resolution * (scales * steps))
    )
    return Hessian(
        scales, values, vectors, floor, slopes, is_held, gaps, is_finite, rounding
    )


@jax.jit
def of_hessian(hessian: Hessian, rows_at_minimum: Array, steps: Array) -> Verdict:
    """Judge a likelihood fit, from its Hessian and the one a Newton step further on.

    Along a curved valley, as for `a * b`, the curvature is zero only at the very
    bottom. A solver stops a little short of that. So a direction is also flat if its
    curvature does not survive the rest of the way.
    """
    scales, is_held = hessian.scales, hessian.is_held
    units = 1 / (scales * steps)
    widths = 1 / jnp.sqrt(hessian.curvatures)

    later = _scaled(rows_at_minimum, steps, scales, is_held)
    values_later = jnp.sum(hessian.vectors * matmul(later, hessian.vectors), axis=0)
    vanishes = jnp.abs(values_later) < jnp.abs(hessian.values) / 2
    is_flat = (jnp.abs(hessian.values) <= hessian.floor) | vanishes
    is_valid = hessian.is_finite & (is_flat | (hessian.values > 0)).all()
    nan = jnp.full((), math.nan, units.dtype)
    # The curvature that vanishes is an error of the matrix, just as rounding is.
    grain = hessian.floor / _FLAT_EIGENVALUE
    error = _LEAK * (grain + jnp.abs(hessian.values - values_later))
    spread = Spread(
        jnp.where(is_held, 0, units),
        hessian.vectors * jnp.where(is_flat, 1 / error, widths)[None],
        is_flat,
        widths,
        jnp.where(is_valid, 1, nan),
        is_held,
        hessian.gaps,
    )
    return Verdict(spread, is_valid & hessian.is_stationary, nan)


class Errors(NamedTuple):
    """The errors of some quantities that depend on the coordinates.

    Attributes:
        stderr: The standard errors.
        at_bound: Which quantities are set by coordinates that are held at a bound.
        directions: Unit vectors, whose dot products are the correlations.
    """

    stderr: Array
    at_bound: Array
    directions: Array


@jax.jit
def propagate(spread: Spread, rows: Array, drifts: Array) -> Errors:
    """Give the errors of some quantities.

    Args:
        spread: The errors of the coordinates.
        rows: The change of the quantities by the step of each coordinate.
        drifts: Which of them are known to change along a flat axis.
    """
    changes = rows.T * spread.units[None]
    sizes = _or_one(jnp.abs(changes).max(axis=1))
    along_axes = matmul(changes / sizes[:, None], spread.axes)
    resolved = jnp.where(spread.is_flat[None], 0, along_axes)
    lengths = jnp.linalg.norm(resolved, axis=1)
    stderr = sizes * lengths * spread.noise

    # A quantity is undetermined if it changes along a flat axis by more than rounding
    # explains. Even a slight change counts, as that axis has no finite error.
    leak = jnp.linalg.norm(resolved * spread.leaks[None], axis=1)
    is_undetermined = drifts | (jnp.linalg.norm(along_axes - resolved, axis=1) > leak)
    held = jnp.where(spread.is_held[:, None], jnp.abs(rows), 0)
    at_bound = held.any(axis=0) & (matmul(spread.gaps, held) >= stderr)
    at_bound &= ~is_undetermined
    stderr = jnp.where(is_undetermined & ~jnp.isnan(stderr), jnp.inf, stderr)
    stderr = jnp.where(at_bound, jnp.nan, stderr)
    return Errors(stderr, at_bound, resolved / lengths[:, None])


@jax.jit
def correlations(errors: Errors) -> Array:
    directions = jnp.where(
        jnp.isfinite(errors.stderr)[:, None], errors.directions, jnp.nan
    )
    return jnp.clip(matmul(directions, directions.T), -1, 1)
