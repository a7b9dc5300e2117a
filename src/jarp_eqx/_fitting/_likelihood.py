"""The analysis of a negative log-likelihood, from its Hessian."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jarp_eqx._fitting._covariance import (
    DECOMPOSITION_ERROR,
    NEAR,
    Analysis,
    Array,
    Covariance,
    Position,
    hidden_axes,
    matmul,
    namespace,
    norm,
    or_one,
)

# Below this multiple of the rounding, an eigenvalue counts as zero.
_FLAT_EIGENVALUE = 0.1

# Takes a point and directions as rows, and gives the gradient's change along each.
HessianAlong = Callable[[Array, Array], Array]


class _Axes(NamedTuple):
    """Directions that a Hessian does not couple, with some coordinates held.

    Attributes:
        directions: Unit vectors, as columns.
        curvatures: The curvature along each. They are NaN if the Hessian is not finite.
        uncertainties: How far each curvature may be from that at the very minimum.
        is_held: The coordinates that take no part.
    """

    directions: Array
    curvatures: Array
    uncertainties: Array
    is_held: Array


class _Hessian:
    """A Hessian at a point, in units that give each coordinate a curvature of one."""

    def __init__(
        self, at: Position, gradient: Array, rows: Array, measure_along: HessianAlong
    ) -> None:
        self.at, self._measure_along = at, measure_along
        self.xp = xp = namespace(rows)
        self.floor, self.diagonal = _FLAT_EIGENVALUE * at.eps, xp.diagonal(rows)
        self.is_idle = (rows == 0).all(axis=1) & (gradient == 0)
        # Without a curvature, a coordinate is measured by its slope.
        by_slope = xp.where(gradient == 0, at.steps, 1 / abs(gradient))
        by_curvature = at.steps**0.5 / abs(self.diagonal) ** 0.5
        self.units = xp.where(self.diagonal == 0, by_slope, by_curvature)
        self.matrix = rows * self.units[None] * (self.units / at.steps)[:, None]

    def _measure(self, point: Array, basis: Array, is_held: Array) -> Array:
        is_out = is_held | self.is_idle
        tangents = self.xp.where(is_out[None], 0, basis.T * self.units[None])
        return matmul(self._measure_along(point, tangents), tangents.T)

    def _eigen(self, matrix: Array) -> tuple[Array, Array]:
        xp = self.xp
        is_finite = xp.isfinite(matrix).all()
        values, vectors = xp.linalg.eigh(
            xp.where(is_finite, (matrix + matrix.T) / 2, 0)
        )
        return xp.where(is_finite, values, math.nan), vectors

    def axes(self, is_held: Array) -> _Axes:
        xp, is_out = self.xp, is_held | self.is_idle
        matrix = xp.where(is_out[None] | is_out[:, None], 0, self.matrix)
        values, vectors = self._eigen(matrix)
        # Rounding blurs the small eigenvalues. Along their own eigenvectors they are
        # no longer the difference of large numbers, so they are measured again there.
        # Each direction is stretched only halfway to a curvature of one, since equal
        # curvatures would let the second decomposition mix the directions.
        basis = vectors * xp.fmax(abs(values), self.floor)[None] ** -0.25
        values, vectors = self._eigen(self._measure(self.at.point, basis, is_held))
        directions = matmul(basis, vectors)
        lengths = norm(directions.T)
        return _Axes(
            directions / lengths[None], values / lengths**2, 0 * values, is_held
        )

    def tested(self, axes: _Axes, further: Array, share: Array) -> _Axes:
        """The axes, with a share of each curvature's change on the way to a point."""
        later = self.xp.diagonal(self._measure(further, axes.directions, axes.is_held))
        change = share * abs(later - axes.curvatures)
        return axes._replace(uncertainties=self.xp.nan_to_num(change))

    def errors(self, axes: _Axes) -> Array:
        return self.xp.maximum(abs(axes.curvatures), self.floor) ** -0.5

    def is_flat(self, axes: _Axes) -> Array:
        return abs(axes.curvatures) <= self.xp.maximum(
            self.floor, 2 * axes.uncertainties
        )

    def is_convex(self, axes: _Axes) -> Array:
        return (self.is_flat(axes) | (axes.curvatures > 0)).all()

    def curves_downward(self, free: _Axes) -> Array:
        """Along which held coordinates the cost does, as the free ones follow."""
        xp = self.xp
        lengths = xp.where(self.is_flat(free), 0, self.errors(free))
        toward_free = xp.where(free.is_held[None], 0, self.matrix)
        coupling = matmul(toward_free, free.directions * lengths[None])
        remaining = xp.diagonal(self.matrix) - (coupling**2).sum(axis=1)
        return ~(remaining > -100 * self.at.eps) | (self.diagonal == 0)

    def covariance(self, axes: _Axes, is_active: Array, noise: Array) -> Covariance:
        xp, is_flat, errors = self.xp, self.is_flat(axes), self.errors(axes)
        is_out = self.is_idle | axes.is_held
        is_hidden = hidden_axes(is_flat, is_out)
        of_matrix = DECOMPOSITION_ERROR * (self.at.eps + axes.uncertainties)
        lengths = xp.where(is_flat, xp.where(is_hidden, 1 / of_matrix, 0), errors)
        return Covariance(
            xp.where(is_out, 0, self.units),
            axes.directions * lengths[None],
            is_hidden,
            errors,
            noise.astype(errors.dtype),
            self.is_idle,
            axes.is_held,
            *self.at.at_bound(is_active),
        )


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
    xp, hessian = namespace(rows), _Hessian(at, gradient, rows, hessian_along)
    units, is_curved = hessian.units, hessian.diagonal != 0
    slopes = gradient * units
    gaps = at.gaps(slopes) / units
    # A transform flattens out toward its end. That curvature is none of the cost's.
    of_transform = xp.where(is_transformed, abs(slopes) / or_one(gaps), 0)
    is_active = at.is_active(slopes, gaps, xp.sign(hessian.diagonal) - of_transform)

    free, is_moving = hessian.axes(is_active), ~(is_active | hessian.is_idle)
    errors = hessian.errors(free)
    along_axes = -matmul(xp.where(is_moving, slopes, 0), free.directions) * errors
    rounding = norm(xp.where(is_moving & is_curved, at.resolution / units, 0))
    distance = xp.maximum(norm(along_axes) - rounding, 0)

    def step(lengths: Array, is_used: Array) -> Array:
        in_units = matmul(free.directions, xp.where(is_used, lengths * errors, 0))
        return xp.where(is_moving, in_units * units, 0)

    # Along a curved valley, as for `a * b`, the curvature is zero only at the very
    # bottom, and grows with the distance from there. So a direction is also flat if
    # its curvature does not survive the rest of the way, and a few roundings more.
    # A step that short would be lost, so we take a longer one and scale its effect.
    is_used = free.curvatures > hessian.floor
    beyond = along_axes + xp.where(along_axes < 0, -4 * rounding, 4 * rounding)
    share = xp.clip(norm(xp.where(is_used, beyond, 0)) / (3 * NEAR), 0.01, 1)
    share = xp.where(norm(along_axes) > 100 * rounding, 1, share)
    move = xp.where(distance <= NEAR, step(beyond / share, is_used), 0)
    further = xp.clip(at.point + move, at.lower, at.upper)
    axes = free = hessian.tested(free, further, share)

    # The errors hold only those active coordinates that must be held, or else all.
    if at.may_have(is_active):
        is_held = is_active & (is_transformed | hessian.curves_downward(free))
        wider = hessian.tested(hessian.axes(is_held), further, share)
        is_convex = hessian.is_convex(wider)
        axes = jax.tree.map(lambda a, b: xp.where(is_convex, a, b), wider, free)

    is_minimum = hessian.is_convex(free) & xp.isfinite(cost + distance)
    is_coarse = at.grain(units, is_curved) > 1
    return Analysis(
        hessian.covariance(axes, is_active, noise=xp.where(is_minimum, 1, math.nan)),
        cost=cost,
        dof=None,
        newton_step=step(along_axes, ~hessian.is_flat(free)),
        distance=xp.where(is_minimum, distance, math.nan),
        is_resolved=~is_coarse,
        is_coarse=is_coarse,
        active_bounds=at.active_bounds(slopes, is_active),
    )
