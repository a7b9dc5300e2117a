"""The analysis of a sum of squares, from its Jacobian."""

import math

from jarp_eqx._fitting._covariance import (
    DECOMPOSITION_ERROR,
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

# Below this multiple of the rounding, a singular value counts as zero.
_FLAT_SINGULAR_VALUE = 30
# How many residuals one QR decomposition takes.
_BLOCK = 1024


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

    def decompose(matrix: Array) -> tuple[Array, Array, Array]:
        """The principal axes, which are flat, and the Newton step along each."""
        left, singular, right = xp.linalg.svd(matrix)
        rounding = at.eps * xp.maximum(singular[0], 1)
        is_flat = singular < _FLAT_SINGULAR_VALUE * rounding
        singular = xp.where(is_flat, DECOMPOSITION_ERROR * rounding, singular)
        along_axes = xp.where(is_flat, 0, -total * matmul(misfit, left))
        return right.T / singular[None], is_flat, along_axes

    axes, is_flat, along_axes = decompose(jacobian)
    dof = count - (~is_flat).sum(dtype=count.dtype)
    scatter = xp.where(dof > 0, total / dof.astype(total.dtype) ** 0.5, math.nan)
    # The rounding of the values is noise too, and may be more than the scatter shows.
    grain = at.grain(units, ~is_idle)
    noise = 1 if absolute_sigma else xp.maximum(scatter, grain)
    noise = xp.where(is_finite, noise, math.nan).astype(total.dtype)

    slopes = matmul(misfit, jacobian) * (total / or_one(noise))
    errors = or_one(units) * or_one(noise)
    is_active = at.is_active(slopes, at.gaps(slopes) / errors, 1)
    free_axes = axes
    if at.may_have(is_active):
        free_axes, _, along_axes = decompose(xp.where(is_active[None], 0, jacobian))
    is_moving = ~(is_active | is_idle)
    rounding = norm(xp.where(is_moving, at.resolution / or_one(units), 0))
    excess = xp.maximum(norm(along_axes) - rounding, 0)
    is_coarse = grain > (1 if absolute_sigma else scatter)

    is_hidden = hidden_axes(is_flat, is_idle)
    covariance = Covariance(
        units,
        xp.where((is_flat & ~is_hidden)[None], 0, axes),
        is_hidden,
        xp.ones_like(units),
        noise,
        is_idle,
        xp.zeros_like(is_idle),
        *at.at_bound(is_active),
    )
    return Analysis(
        covariance,
        cost=xp.where(is_finite, total**2, math.nan),
        dof=dof,
        newton_step=xp.where(is_moving, units * matmul(free_axes, along_axes), 0),
        distance=xp.where(noise == 0, 0, excess / noise),
        is_resolved=grain <= noise,
        is_coarse=is_coarse,
        active_bounds=at.active_bounds(slopes, is_active),
    )
