"""Find a minimum under jit or vmap, with optimistix's Levenberg-Marquardt method.

optimistix solves for each damped step, and its trust region judges the step and sets
the damping. We hand those two parts the problem one step at a time, because its whole
solvers take no bounds, keep the scale of their start, and cannot stop by the size of
the standard errors. Stopping by that size halves the steps that a batch waits for.
"""

from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jarp_eqx._fitting._covariance import NEAR, or_one
from jarp_eqx._fitting._least_squares import triangle_of
from jarp_eqx._fitting._objective import Candidate, Objective

try:
    import lineax
    import optimistix
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "Under jit or vmap, jarp.fit solves with optimistix. Install it with `pip "
        "install optimistix`, or install this package with its extra `fit`."
    ) from error

_MAX_ROUNDS = 5
# A round after the first starts near the minimum, so it starts with little damping.
_LATER_STEP_SIZE = 1e8
# To decide when to stop, a round assumes that no direction has less than this share of
# the curvature along one coordinate. If one does, the next round makes up for it.
_LEAST_CURVATURE = 1e-3
# From within this many standard errors, a round starts with the last one's Newton step.
_NEWTON_RANGE = 3
# One step covers at most this share of the way to a bound that is still far.
_MOST_OF_THE_WAY = 0.7

_SEARCH = optimistix.ClassicalTrustRegion(high_cutoff=0.75, high_constant=5)


class _Round(NamedTuple):
    start: Array
    best: Candidate
    num_steps: Array
    num_rounds: Array


def minimise(objective: Objective, start: Array, max_steps: int) -> Candidate:
    """Solve, and while that stops short, scale again and go on from there."""
    analyse = jax.jit(objective.analyse)

    def goes_on(last: _Round) -> Array:
        analysis = last.best.analysis
        is_short = ~analysis.converged & jnp.isfinite(analysis.cost)
        may_go_on = (last.num_steps < max_steps) & (last.num_rounds < _MAX_ROUNDS)
        return (last.num_rounds == 0) | (is_short & may_go_on)

    def run(last: _Round) -> _Round:
        step_size = jnp.where(last.num_rounds == 0, 1.0, _LATER_STEP_SIZE)
        point, taken = _Run(objective, last.start, step_size).solve(
            max_steps - last.num_steps
        )
        best = analyse(point)
        is_near = best.analysis.distance < _NEWTON_RANGE
        following = point + jnp.where(is_near, best.analysis.newton_step, 0)
        following = jnp.clip(following, *objective.bounds)
        return _Round(following, best, last.num_steps + taken, last.num_rounds + 1)

    blank = jax.tree.map(jnp.zeros_like, analyse.eval_shape(start))
    zero = jnp.int32(0)
    best = jax.lax.while_loop(goes_on, run, _Round(start, blank, zero, zero)).best
    return _without_derivative(best)


@jax.custom_jvp
def _without_derivative(best: Candidate) -> Candidate:
    return best


@_without_derivative.defjvp
def _refuse_derivative(primals: object, tangents: object) -> NoReturn:
    # JAX would differentiate the solver's steps, which stop short of the minimum.
    raise TypeError(
        "jarp.fit cannot be differentiated. To differentiate a minimum by its data, "
        "give the params of jarp.parameters to optimistix.least_squares or minimise."
    )


class _Quadratic(NamedTuple):
    """The cost around a point, by the step of each coordinate.

    Attributes:
        cost: Half the sum of squares, or the negative log-likelihood.
        gradient: Its gradient.
        matrix: The Hessian of a likelihood, or the triangle of the Jacobian.
        misfit: The residuals, in the basis of that triangle.
    """

    cost: Array
    gradient: Array
    matrix: Array
    misfit: Array | None

    @property
    def scales(self) -> Array:
        """The root of the curvature along each coordinate."""
        if self.misfit is None:
            return jnp.sqrt(abs(jnp.diagonal(self.matrix)))
        return jnp.linalg.norm(self.matrix, axis=0)

    def in_units(self, units: Array) -> Any:
        """As optimistix takes it, for coordinates that count in these units."""
        if self.misfit is not None:
            jacobian = lineax.MatrixLinearOperator(self.matrix * units[None])
            return optimistix.FunctionInfo.ResidualJac(self.misfit, jacobian)
        # Where the Hessian curves downward the step is NaN, until the damping grows.
        hessian = lineax.MatrixLinearOperator(
            self.matrix * units[None] * units[:, None], lineax.positive_semidefinite_tag
        )
        zero = jnp.zeros_like(self.cost)
        return optimistix.FunctionInfo.EvalGradHessian(
            zero, self.gradient * units, hessian
        )


# Equinox caches a part of this for ever, with all that its trace holds. In a trace of
# its own, that is none of the user's data.
@jax.jit
def _damped_step(here: _Quadratic, units: Array, step_size: Array) -> Array:
    solver = lineax.Cholesky() if here.misfit is None else lineax.QR()
    descent, scaled = optimistix.DampedNewtonDescent(solver), here.in_units(units)
    state = descent.query(units, scaled, descent.init(units, scaled))
    return units * descent.step(step_size, state)[0]


class _State(NamedTuple):
    """The solver between two steps.

    Attributes:
        point: The best point so far.
        here: The cost around it.
        trial: The point to try next.
        size: What the residuals are divided by, so that their squares fit the dtype.
        scales: The largest of each of the scales so far, as in MINPACK.
        search: The state of the trust region.
        num_steps: How many points were tried.
        is_done: Whether another step would gain nothing.
    """

    point: Array
    here: _Quadratic
    trial: Array
    size: Array
    scales: Array
    search: Any
    num_steps: Array
    is_done: Array


class _Run:
    """One run of the solver, whose scale comes from its start."""

    def __init__(
        self, objective: Objective, start: Array, first_step_size: Array
    ) -> None:
        self.objective, self.start, self.first_step_size = (
            objective,
            start,
            first_step_size,
        )
        self.steps = objective.steps(start)

    def solve(self, max_steps: Array) -> tuple[Array, Array]:
        """Give the best point, and the number of steps."""
        start = self.start
        zeros, zero = jnp.zeros_like(start), jnp.zeros((), start.dtype)
        misfit = None if self.objective.is_likelihood else zeros
        blank = _Quadratic(zero, zeros, jnp.diag(zeros), misfit)
        search = _SEARCH.init(start, blank.in_units(zeros))
        last = jax.lax.while_loop(
            lambda state: (state.num_steps < max_steps) & ~state.is_done,
            self._step,
            _State(
                start, blank, start, zero, zeros, search, jnp.int32(0), jnp.bool_(False)
            ),
        )
        return last.point, last.num_steps

    def _step(self, state: _State) -> _State:
        there, size = self._measure(state.trial, state.size)
        move = (state.trial - state.point) / self.steps
        before = state.here.in_units(jnp.ones_like(move))
        after = optimistix.FunctionInfo.Eval(
            before.as_min() + self._change(state, there, move)
        )
        step_size, is_accepted, _, search = _SEARCH.step(
            state.num_steps == 0,
            jnp.zeros_like(move),
            move,
            before,
            after,
            state.search,
        )
        point, here = jax.tree.map(
            lambda new, old: jnp.where(is_accepted, new, old),
            (state.trial, there),
            (state.point, state.here),
        )
        scales = jnp.maximum(state.scales, here.scales)
        step_size = (step_size * self.first_step_size).astype(point.dtype)
        trial, is_done = self._propose(
            point, here, scales, self._noise(here, size), step_size
        )
        return _State(
            point, here, trial, size, scales, search, state.num_steps + 1, is_done
        )

    def _measure(self, point: Array, size: Array) -> tuple[_Quadratic, Array]:
        steps = self.steps
        cost, values, rows = self.objective.derivatives(point, jnp.diag(steps))
        if cost is not None:
            return _Quadratic(cost, values * steps, rows * steps[None], None), size
        size = jnp.where(size > 0, size, or_one(abs(values).max()))
        triangle = triangle_of(jnp.concatenate([rows, values[None]]).T / size)
        jacobian, misfit = triangle[:-1, :-1], triangle[:-1, -1]
        gradient = jnp.sum(jacobian * misfit[:, None], axis=0)
        cost = jnp.sum(triangle[:, -1] ** 2) / 2
        return _Quadratic(cost, gradient, jacobian, misfit), size

    def _noise(self, here: _Quadratic, size: Array) -> Array | float:
        if self.objective.is_likelihood:
            return 1.0
        if self.objective.absolute_sigma:
            return 1 / size
        return jnp.sqrt(2 * here.cost / self.objective.count.astype(size.dtype))

    def _change(self, state: _State, there: _Quadratic, move: Array) -> Array:
        """The change of the cost, or infinity if the step is to be refused.

        Where rounding blurs the difference of two costs, their gradients give it.
        """
        here = state.here
        blur = 100 * abs(here.cost)
        if not self.objective.is_likelihood:  # a residual is as blurred as the model
            model_size = jnp.sum(abs(state.point / self.steps) * state.scales)
            blur += jnp.sqrt(2 * here.cost) * model_size
        change = there.cost - here.cost
        by_gradients = jnp.sum((here.gradient + there.gradient) * move) / 2
        change = jnp.where(
            abs(change) < self.objective.eps * blur, by_gradients, change
        )
        is_usable = jnp.isfinite(there.matrix).all() & (move != 0).any()
        return jnp.where(is_usable & (change <= 0), change, jnp.inf)

    def _propose(
        self,
        point: Array,
        here: _Quadratic,
        scales: Array,
        noise: Array | float,
        step_size: Array,
    ) -> tuple[Array, Array]:
        """The next point to try, and whether it would gain too little to go on."""
        lower, upper = self.objective.bounds
        is_active = jnp.where(here.gradient > 0, point <= lower, point >= upper)
        units = jnp.where(is_active, 0, 1 / or_one(scales))
        move = _damped_step(here, units, step_size)

        def limit(bound: Array) -> Array:
            """A leap onto a bound could leave a width of zero, with no way back."""
            is_far = abs(bound - point) / self.steps * scales > NEAR * noise
            return jnp.where(is_far, point + _MOST_OF_THE_WAY * (bound - point), bound)

        trial = jnp.clip(point + move * self.steps, limit(lower), limit(upper))
        is_finite = jnp.isfinite(trial).all()

        # Damping shortens a step, so a damped one must gain even less to be the last.
        enough = (NEAR / 3 * noise) ** 2 * jnp.minimum(step_size * _LEAST_CURVATURE, 1)
        is_done = (-jnp.sum(move * here.gradient) <= enough) | (trial == point).all()
        is_stuck = ~jnp.isfinite(here.cost + here.gradient.sum()) | (
            step_size < self.objective.eps
        )
        return jnp.where(is_finite, trial, point), is_done | is_stuck
