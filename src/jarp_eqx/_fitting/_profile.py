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
# The relative accuracy of the rise at an end.
_ACCURACY = 1e-3
# How many fits may be spent on the way to one distance.
_MAX_FITS = 200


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
    for entry, index in chosen.items():
        for row, side in enumerate((-1, 1)):
            profile = _Profile(objective, best, index, side, num_errors, max_steps)
            ends[row, entry] = profile.end()
    return ends


class _Profile:
    """The profile of one coordinate on one side of the best point.

    It goes by the distance from there. Its *rise* is the root of the change in χ², as a
    share of what the confidence allows. So it is nearly linear, and 1 at the end.
    """

    def __init__(
        self,
        objective: Objective,
        best: Candidate,
        index: int,
        side: int,
        num_errors: float,
        max_steps: int,
    ) -> None:
        self.objective, self.best, self.max_steps = objective, best, max_steps
        self.index, self.side, self.num_errors = index, side, float(num_errors)
        self.centre = float(best.point[index])
        self.name = shown(objective.coordinates.path_at(index))
        self.rises = {0.0: 0.0}
        self.inside = {0.0: best.point}  # the fits so far with a rise below 1
        self.edge = math.inf  # the distance past which the function has no value

    def end(self) -> float:
        from scipy.optimize import brentq

        bound = float(self.objective.bounds[self.side > 0][self.index])
        room, (width, reach) = abs(bound - self.centre), self._width_and_reach()
        distance = min(width, room)
        while self._rise(distance) < 1:
            if distance >= min(room, reach):
                return bound
            distance = min(2 * distance, room)

        def excess(distance: float) -> float:
            rise = min(self._rise(distance), 2)
            return 0 if abs(rise - 1) < _ACCURACY else rise - 1

        if self.edge < math.inf:
            return self.centre + self.side * self.edge
        inside, least = max(self.inside), 1e-12 * distance
        distance, _ = brentq(excess, inside, distance, xtol=least, full_output=True)
        return self.centre + self.side * float(distance)

    def _grain(self, distance: float) -> float:
        """The least change of a distance that the model's dtype can show."""
        value = self.centre + self.side * distance
        return max(self.objective.eps * abs(value), 1e-12 * distance, math.ulp(0))

    def _width_and_reach(self) -> tuple[float, float]:
        """Where to look for the end first, and where to give up."""
        covariance, eps = self.best.analysis.covariance, self.objective.eps
        steps = self.objective.steps(self.best.point)
        rows = np.where(np.arange(len(steps)) == self.index, steps, 0)[:, None]
        with np.errstate(all="ignore"):
            (error,) = propagate(covariance, rows, steps, eps).stderr
        # The error with the others held is the least that the interval can be.
        least = covariance.units[self.index] * covariance.noise
        size = error if 0 < error < math.inf else least or steps[self.index]
        width = float(self.num_errors * size)
        # Further out, the rounding of the value would pass for a rise.
        resolved = float(NEAR * least / eps) or math.inf
        return width, max(min(_MAX_WIDTHS * width, resolved), 4 * width)

    def _rise(self, goal: float) -> float:
        """The rise at a distance, or infinity if it passes 1 on the way there.

        A fit that fails says nothing, since its start may be at fault. So we go halfway
        back, and try again from the fit that we find there.
        """
        distance = goal
        for _ in range(_MAX_FITS):
            if goal in self.rises or goal >= self.edge:
                return self.rises.get(goal, math.inf)
            known = max(x for x in self.inside if x <= distance)
            there = self._fit(distance, self.inside[known])
            rise = self._rise_to(there)
            if rise < 1:
                self.rises[distance], self.inside[distance] = rise, there.point
                distance = min(goal, 3 * distance - 2 * known)
            elif there.analysis.converged:
                self.rises[goal], self.rises[distance] = math.inf, rise
            elif distance - known > self._grain(distance):
                distance = (known + distance) / 2
            elif self._has_no_value(there.point):
                self.edge = distance
            else:
                break
        raise RuntimeError(
            f"{_SUBJECT}: on the way {'up' if self.side > 0 else 'down'} from the best "
            f"{self.name}, the other values do not converge, or a derivative is not "
            "finite. Look for a root or a power of zero, bound a value that runs away, "
            "raise max_steps, or enable 64-bit types."
        )

    def _fit(self, distance: float, start: np.ndarray) -> Candidate:
        """Minimise over the other coordinates, with this one held at a distance."""
        start = start.copy()
        start[self.index] = self.centre + self.side * distance
        lower, upper = (side.copy() for side in self.objective.bounds)
        start = self.objective.rounded(np.clip(start, lower, upper))
        lower[self.index] = upper[self.index] = start[self.index]
        return minimise(self.objective, start, (lower, upper), self.max_steps)

    def _has_no_value(self, point: np.ndarray) -> bool:
        cost, values, _ = self.objective.at(point)
        return not np.isfinite(values if cost is None else cost).all()

    def _rise_to(self, there: Candidate) -> float:
        change = self._change(there)
        if change < -NEAR:
            raise RuntimeError(
                f"{_SUBJECT}: the profile of {self.name} has found a lower cost, so "
                "this fit is only a local minimum. Start again with it further "
                f"{'up' if self.side > 0 else 'down'}."
            )
        return math.sqrt(max(change, 0)) / self.num_errors  # a NaN stays one

    def _change(self, there: Candidate) -> float:
        """The change of χ², or of twice a likelihood, from the best point to another.

        In float32, rounding blurs a cost far more than its slope. So we integrate the
        slope, wherever it is so smooth that half as many points give the same.
        """
        from scipy.integrate import romb

        best, objective = self.best, self.objective
        noise = float(best.analysis.covariance.noise) or math.ulp(0)
        factor = 2 if objective.is_likelihood else 1 / noise / noise
        change = factor * float(there.analysis.cost - best.analysis.cost)
        if objective.eps == np.finfo(float).eps or not math.isfinite(change):
            return change
        way = there.point - best.point

        def slope(share: float) -> float:
            point = best.point + share * way
            cost, values, rows = objective.at(point)
            if cost is None:
                return 2 * factor * (way / objective.steps(point)) @ (rows @ values)
            return factor * way @ values

        with np.errstate(all="ignore"):
            slopes = list(map(slope, np.linspace(0, 1, 9)))
            fine, coarse = romb(slopes, 1 / 8), romb(slopes[::2], 1 / 4)
        return float(fine) if abs(fine - coarse) < max(abs(fine), 1) / 50 else change
