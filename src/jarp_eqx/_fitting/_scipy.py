"""Find a minimum outside jit: SciPy's trust region, and then Newton steps."""

import functools
import math

import numpy as np

from jarp_eqx._fitting._covariance import NEAR, norm
from jarp_eqx._fitting._least_squares import triangle_of
from jarp_eqx._fitting._objective import Candidate, Derivatives, Objective

Bounds = tuple[np.ndarray, np.ndarray]

_MAX_ROUNDS = 5
_MAX_NEWTON_STEPS = 8
# How far a likelihood may fall in one round, as a multiple of its size.
_HEADROOM = 1000


def minimise(
    objective: Objective, start: np.ndarray, bounds: Bounds, max_steps: int
) -> Candidate:
    """Solve, and while that stops short, scale again and go on from there.

    A coordinate with equal bounds is held.
    """
    point, num_rounds = start, 0
    while True:
        found, num_steps = _solve(objective, point, bounds, max_steps)
        max_steps, num_rounds = max_steps - num_steps, num_rounds + 1
        best = objective.analyse(found, bounds)
        best = _onto_bounds(objective, best, start, bounds)
        best = _polish(objective, best, bounds, min(_MAX_NEWTON_STEPS, max_steps))
        is_spent = max_steps <= 0 or num_rounds == _MAX_ROUNDS
        if best.analysis.converged or is_spent or (best.point == point).all():
            return best
        point = best.point


def _is_no_worse(objective: Objective, new: Candidate, old: Candidate) -> bool:
    """Whether the cost has risen by no more than rounding and one error explain."""
    cost, noise = old.analysis.cost, np.nan_to_num(old.analysis.covariance.noise)
    return new.analysis.cost <= cost + noise**2 / 2 + 100 * objective.eps * abs(cost)


def _onto_bounds(
    objective: Objective, best: Candidate, start: np.ndarray, bounds: Bounds
) -> Candidate:
    """Put each value exactly on the bound that it has as good as reached.

    SciPy stays strictly inside. But only at a height of zero does it show that a peak
    has no centre, which would otherwise never converge.
    """
    bound = best.analysis.active_bounds
    with np.errstate(invalid="ignore"):
        has_arrived = abs(best.point - bound) <= abs(start - bound) / 1000
    point = np.where(has_arrived | (start == bound), bound, best.point)
    if (point == best.point).all():
        return best
    there = objective.analyse(point, bounds)
    is_sound = np.isfinite(there.analysis.distance) and _is_no_worse(
        objective, there, best
    )
    return there if is_sound else best


def _polish(
    objective: Objective, best: Candidate, bounds: Bounds, num_steps: int
) -> Candidate:
    """Take Newton steps, and keep the point that is nearest to a minimum.

    They go by the gradient, which rounding blurs much later than the cost. A step may
    go uphill on the way, as it does to cut a corner of a narrow valley.
    """
    latest = best
    for _ in range(num_steps):
        if not latest.analysis.distance > NEAR / 100:
            break
        point = np.clip(latest.point + latest.analysis.newton_step, *bounds)
        latest = objective.analyse(objective.rounded(point), bounds)
        is_nearer = latest.analysis.distance < best.analysis.distance
        if is_nearer and _is_no_worse(objective, latest, best):
            best = latest
        elif best.analysis.converged:
            break
    return best


def _solve(
    objective: Objective, start: np.ndarray, bounds: Bounds, max_steps: int
) -> tuple[np.ndarray, int]:
    """One run of SciPy's solver. Give its result and its number of steps."""
    from scipy.optimize import least_squares

    lower, upper = bounds
    is_free = lower < upper

    first, steps = objective.at(start), objective.steps(start)
    if not (is_free.any() and _is_finite(first)):
        return start, 0
    # SciPy's tolerances are absolute, so its problem is one without units: the
    # residuals have a length of one, and so has their change by each coordinate.
    if first.cost is None:
        size, least = norm(first.values) or 1.0, 0.0
    else:
        headroom = _HEADROOM * (1 + abs(first.cost))
        size, least = math.sqrt(2 * headroom), first.cost - headroom
    lengths = norm(_as_residuals(first, steps, least)[1]) / size
    units = (steps / np.where(lengths > 0, lengths, 1))[is_free]
    # SciPy's first step is as long as its start, which must thus not be near zero.
    first_z = np.maximum(abs(start[is_free]) / units, 0.01)

    def point_at(z: np.ndarray) -> np.ndarray:
        point = start.copy()
        point[is_free] = start[is_free] + (z - first_z) * units
        return objective.rounded(np.clip(point, lower, upper))

    @functools.lru_cache(maxsize=2)  # the last steps round to points that are known
    def linearise(key: bytes) -> tuple[np.ndarray, np.ndarray]:
        point = np.frombuffer(key)
        at, steps = objective.at(point), objective.steps(point)
        if not _is_finite(at):  # SciPy then tries a shorter step
            return np.full(len(point) + 1, np.nan), np.zeros(0)
        residuals, rows = _as_residuals(at, steps, least)
        return residuals / size, rows[is_free].T * (units / steps[is_free] / size)

    low, high = ((side - start)[is_free] / units + first_z for side in bounds)
    # SciPy would nudge a start off its bound, and take its scales from there. Beside a
    # height of 1e-10, that lets a width run away.
    margin = 1e-9 * (1 + first_z)
    low, high = np.minimum(low, first_z - margin), np.maximum(high, first_z + margin)
    with np.errstate(all="ignore"):
        solution = least_squares(
            lambda z: linearise(point_at(z).tobytes())[0],
            first_z,
            lambda z: linearise(point_at(z).tobytes())[1],  # pyright: ignore[reportArgumentType]
            bounds=(low, high),
            x_scale="jac",
            ftol=1e-12 if objective.is_likelihood else 1e-9,
            xtol=1e-10,
            gtol=1e-15,
            max_nfev=max_steps,
        )
    return point_at(solution.x), solution.nfev


def _is_finite(at: Derivatives) -> bool:
    return all(np.isfinite(x).all() for x in at if x is not None)


def _as_residuals(
    at: Derivatives, steps: np.ndarray, least: float
) -> tuple[np.ndarray, np.ndarray]:
    """A few residuals and their rows, with the value and the derivatives of the cost.

    For a sum of squares they are the triangle of a QR decomposition, which spares SciPy
    decomposing a tall Jacobian at each step.

    A likelihood is given as residuals too, since `least_squares` is SciPy's one quick
    solver that takes both curvature and bounds, and steps back from a NaN. One residual
    is the root of twice the cost above `least`, which gives the value and the gradient.
    The others are zero, and their rows are a root of the Hessian, with any downward
    curvature turned upward.
    """
    if at.cost is None:
        triangle = triangle_of(np.concatenate([at.rows, at.values[None]]).T)
        return triangle[:, -1], triangle[:, :-1].T
    hessian = at.rows * steps[None]
    scales = np.sqrt(abs(np.diagonal(hessian)))
    scales = np.where(scales > 0, scales, 1)
    values, vectors = np.linalg.eigh(hessian / np.outer(scales, scales))
    root = scales[:, None] * vectors * np.sqrt(abs(values))
    height = math.sqrt(2 * max(at.cost - least, 0))
    slopes = at.values * steps / (height or math.inf)
    return np.append(np.zeros(len(steps)), height), np.column_stack([root, slopes])
