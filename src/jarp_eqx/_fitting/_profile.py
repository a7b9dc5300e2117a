"""Intervals from the profile of a cost, as MINOS gives them.

An interval ends where the cost, minimised over the other values, has risen by what the
confidence allows.
"""

import math
from collections.abc import Iterable

import numpy as np
from jaxtyping import PyTree

from jarp_eqx._fitting._covariance import NEAR, propagate
from jarp_eqx._fitting._objective import Candidate, Objective
from jarp_eqx._fitting._scipy import minimise
from jarp_eqx._internals import is_tracing
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._paths._parts import parts, shown
from jarp_eqx._paths._passed_over import reusable
from jarp_eqx._paths._selection import Selection, choose, is_inexact_leaf
from jarp_eqx._text import short

_SUBJECT = "fit(profile=)"
# An interval that has not closed at this many times its expected width never does.
_MAX_WIDTHS = 1e6
# The relative accuracy of each end's distance from the best value.
_ACCURACY = 1e-3


def chosen_entries(
    coordinates: Coordinates, model: PyTree, profile: Selection
) -> dict[int, int]:
    """The coordinate of each entry that `profile` chooses, by the entry's index."""
    if is_tracing():
        raise TypeError(
            f"{_SUBJECT} does not work under jit or vmap. Fit there without it, and "
            "then call jarp.fit outside, from each fitted model that needs intervals."
        )
    all_parts, chosen = parts(model), {}
    sizes = np.cumsum([0, *map(len, coordinates.positions.values())])
    first_entry = dict(zip(coordinates.positions, sizes.tolist(), strict=False))
    for rule in _each_rule(reusable(profile)):
        reached = {}
        for index, choice in choose(all_parts, rule, _SUBJECT, is_inexact_leaf).items():
            path = all_parts[index].path
            if path not in coordinates.positions:
                continue
            is_chosen = np.broadcast_to(choice, coordinates.types[path][0]).ravel()
            for offset in np.flatnonzero(
                is_chosen[coordinates.positions[path]]
            ).tolist():
                _require_own_coordinate(coordinates, path)
                reached[first_entry[path] + offset] = (
                    coordinates.slices[path].start + offset
                )
        if not reached:
            raise ValueError(
                f"{_SUBJECT}: {short(rule)} reaches no free value. Name one that is "
                "fitted, or drop the rule."
            )
        chosen |= reached
    return chosen


def _each_rule(profile: Selection) -> Iterable[Selection]:
    """The patterns of a list one by one, so that each must reach something."""
    if isinstance(profile, list | tuple | set) and set(map(type, profile)) == {str}:
        return profile
    return [profile]


def _require_own_coordinate(coordinates: Coordinates, path: str) -> None:
    if path not in coordinates.slices:
        raise ValueError(
            f"{_SUBJECT}: {shown(path)} is tied, so it has no profile of its own. "
            "Name the free value that it follows from."
        )
    if path in coordinates.transforms:
        raise ValueError(
            f"{_SUBJECT}: {shown(path)} has a transform, so its entries cannot be held "
            "one by one. Give it bounds= in place of the transform, or leave it out."
        )


def intervals(
    objective: Objective,
    best: Candidate,
    chosen: dict[int, int],
    confidence: float,
    max_steps: int,
) -> np.ndarray:
    """The lower and the upper end for each entry, or NaN if it is not chosen."""
    from scipy import special

    tail, dof = (1 + confidence) / 2, best.analysis.dof
    if dof is None or objective.absolute_sigma:
        num_errors = special.ndtri(tail)
    else:  # the noise is an estimate, so this is an F-test
        num_errors = special.stdtrit(dof, tail)
    ends = np.full((2, len(best.entries.values)), np.nan)
    for entry, coordinate in chosen.items():
        for row, side in enumerate((-1, 1)):
            profile = _Profile(objective, best, coordinate, side, max_steps)
            ends[row, entry] = profile.end(float(num_errors))
    return ends


class _Profile:
    """The profile of one coordinate on one side of the best point, by the distance."""

    def __init__(
        self,
        objective: Objective,
        best: Candidate,
        index: int,
        side: int,
        max_steps: int,
    ) -> None:
        self.objective, self.best, self.max_steps = objective, best, max_steps
        self.index, self.side, self.centre = index, side, float(best.point[index])
        self.bound = float(objective.bounds[side > 0][index])
        self.name = shown(objective.coordinates.path_at(index))
        # The rise, in standard errors, and the constrained fit at each distance so far.
        self.known: dict[float, tuple[float, Candidate]] = {0.0: (0.0, best)}

    def end(self, num_errors: float) -> float:
        from scipy.optimize import brentq

        if self.best.analysis.covariance.noise == 0:  # a perfect fit
            return self.centre if self._error() < math.inf else self.bound
        room = abs(self.bound - self.centre)
        width, reach = self._width_and_reach(num_errors)
        inside, outside = 0.0, min(width, room)
        while self._rise(outside, num_errors) < num_errors:
            if outside >= min(room, reach):
                return self.bound
            inside, outside = outside, min(2 * outside, room)
        distance, _ = brentq(
            lambda distance: min(self._rise(distance, num_errors) / num_errors, 2) - 1,
            inside,
            outside,
            xtol=_ACCURACY * outside / 2,
            full_output=True,
        )
        # A fit that stopped short would make the cost too high, and the interval short.
        first_outside = min(
            x for x, (rise, _) in self.known.items() if rise >= num_errors
        )
        rise, there = self.known[first_outside]
        if rise < math.inf and not there.analysis.converged:
            raise RuntimeError(
                f"{_SUBJECT}: with {self.name} held at the end of its interval, the "
                "other values did not converge. Raise max_steps, bound a value that "
                "runs away, or enable 64-bit types."
            )
        return self.centre + self.side * float(distance)

    def _error(self) -> float:
        steps = self.objective.steps(self.best.point)
        rows = np.where(np.arange(len(steps)) == self.index, steps, 0)[:, None]
        with np.errstate(all="ignore"):
            errors = propagate(
                self.best.analysis.covariance, rows, steps, self.objective.eps
            )
        return float(errors.stderr[0])

    def _width_and_reach(self, num_errors: float) -> tuple[float, float]:
        """Where to look for the end first, and where to give up."""
        covariance, eps = self.best.analysis.covariance, self.objective.eps
        # The error with the others held is the least that the interval can be.
        least = float(covariance.units[self.index] * covariance.noise)
        fallback = least or float(self.objective.steps(self.best.point)[self.index])
        width = num_errors * (
            error if 0 < (error := self._error()) < math.inf else fallback
        )
        # Further out, the rounding of the value would pass for a rise.
        resolved = NEAR * least / eps if least else math.inf
        return width, max(min(_MAX_WIDTHS * width, resolved), 4 * width)

    def _rise(self, distance: float, num_errors: float) -> float:
        """The root of twice the rise of the cost, which is nearly linear."""
        if distance in self.known:
            return self.known[distance][0]
        inside = [x for x, (rise, _) in self.known.items() if rise < num_errors]
        start = self.known[min(inside, key=lambda x: abs(x - distance))][1].point.copy()
        lower, upper = (side.copy() for side in self.objective.bounds)
        start[self.index] = self.centre + self.side * distance
        start = self.objective.rounded(np.clip(start, lower, upper))
        lower[self.index] = upper[self.index] = start[self.index]
        there = minimise(self.objective, start, (lower, upper), self.max_steps)
        change = self._change(there)
        if change < -NEAR:
            raise RuntimeError(
                f"{_SUBJECT}: the profile of {self.name} has found a lower cost, so "
                "this fit is only a local minimum. Start again with it further "
                f"{'up' if self.side > 0 else 'down'}."
            )
        rise = math.sqrt(max(change, 0)) if math.isfinite(change) else math.inf
        self.known[distance] = rise, there
        return rise

    def _change(self, there: Candidate) -> float:
        """The rise of χ², or of twice a likelihood, from the best point to another."""
        best, objective = self.best, self.objective
        change = float(there.analysis.cost - best.analysis.cost)
        if not objective.is_likelihood:
            return change / float(best.analysis.covariance.noise) ** 2
        blur = objective.eps * abs(best.analysis.cost)
        if blur < _ACCURACY or not abs(change) < 10 + 100 * blur:
            return 2 * change
        # Rounding blurs a sum of many data, but not its gradient, so integrate that.
        nodes, weights = np.polynomial.legendre.leggauss(6)
        way, steps = there.point - best.point, np.diag(objective.steps(best.point))
        points = (best.point + way * (node + 1) / 2 for node in nodes)
        slopes = [objective.measure(point, steps)[0].values @ way for point in points]
        return float(weights @ slopes)
