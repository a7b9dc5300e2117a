"""`fit`: from a start to the best model, with its errors, in one call."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.core
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx._classes._replace import replace
from jarp_eqx._fitting import _scipy
from jarp_eqx._fitting._objective import Objective
from jarp_eqx._fitting._profile import chosen_entries, intervals
from jarp_eqx._fitting._result import Uncertainty, result_of
from jarp_eqx._parameters._coordinates import Coordinates
from jarp_eqx._parameters._parameters import plan_parameters
from jarp_eqx._partition._arrays import is_integer, is_shaped, on_device
from jarp_eqx._paths._parts import parts, shown, with_changes
from jarp_eqx._paths._passed_over import chosen_if_floats, reusable
from jarp_eqx._paths._rules import ByRule
from jarp_eqx._paths._selection import Selection, is_inexact_leaf
from jarp_eqx._text import array_type, short

_T = TypeVar("_T")

_WHAT_TO_TRY = """What to try:
- Start nearer to the data, and give like components different starts.
- Bound a value that runs away, or raise max_steps. See that nll= has its minus sign.
- See that the cost is smooth. abs, round, max and jnp.where on a fitted value give it
  kinks or steps, where derivatives cannot find a minimum.
- Look for a root or a power of zero, such as a dose of 0, whose derivative is NaN.
- In float32, centre an axis that is far from zero, or enable 64-bit types.
- Pass throw=False to get this fit as it is."""


def fit(
    start: _T,
    /,
    *,
    residuals: Callable[[_T], PyTree] | None = None,
    nll: Callable[[_T], ArrayLike] | None = None,
    where: PyTree = None,
    absolute_sigma: bool = False,
    select: Selection = "**",
    exclude: Selection = (),
    bounds: ByRule | None = None,
    scale: ByRule | None = None,
    transform: ByRule | None = None,
    tie: ByRule | None = None,
    profile: Selection | None = None,
    confidence: float = 0.6827,
    max_steps: int = 1000,
    throw: bool = True,
) -> Uncertainty[_T]:
    """Fit a model by least squares or by maximum likelihood, and give its errors.

    It needs no tolerance and no scale. Outside jit SciPy solves. Under `jax.jit` or
    `jax.vmap` optimistix does, which the extra `fit` installs.

    The options `residuals`, `nll`, `where` and `absolute_sigma` are those of
    [`uncertainty`][jarp_eqx.uncertainty]. `select`, `exclude`, `bounds`, `scale`,
    `transform` and `tie` are those of [`parameters`][jarp_eqx.parameters].

    Args:
        start: The model to start from, as any PyTree. A single number in a dict, list
            or tuple is fitted as a float. A Python number in a module is metadata.
            A value may start on its bound.
        residuals: A function of the model that gives the residuals.
        nll: In place of `residuals`, one that gives the negative log-likelihood.
        where: Which residuals are data.
        absolute_sigma: Whether the residuals are already divided by the true noise.
        select: What is free.
        exclude: What to hold fixed nevertheless.
        bounds: `{rule: (lower, upper)}`, in place of what the fields declare.
        scale: Accepted as in `parameters`. The solvers find their own scales.
        transform: `{rule: transform}`, in place of what the fields declare.
        tie: `{rule: source}`, for values that follow from others.
        profile: [Rules](choosing.md) for the values that get an `interval`, from the
            profile of the cost. This works only outside jit and vmap, and not for a
            tied or transformed value.
        confidence: The probability that such an interval covers the true value.
        max_steps: The most steps that the solver may take.
        throw: Whether a fit that does not converge raises. Under jit or vmap it never
            does: that fit is not `ok`, and the others go on.

    Raises:
        ValueError: If a start is outside its bounds. Outside jit, also if the function
            or its derivative is not finite there.
        RuntimeError: Outside jit, if the fit does not converge.

    Examples:
        >>> x, y = np.arange(5.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1])
        >>> jarp.fit({"a": 1, "b": 0}, residuals=lambda m: m["a"] * x + m["b"] - y)
        name  value  stderr
        a     1.990   0.060
        b      1.04    0.15
        correlation of a and b: -0.82
        reduced χ²: 0.0357, degrees of freedom: 3
    """
    if not isinstance(max_steps, numbers.Integral) or max_steps < 1:
        raise ValueError(f"fit: max_steps is an int from 1 up; got {short(max_steps)}.")
    if not isinstance(confidence, numbers.Real) or not 0 < confidence < 1:
        raise ValueError(
            "fit: confidence is a probability between 0 and 1, such as 0.95; got "
            f"{short(confidence)}."
        )
    select, exclude = reusable(select), reusable(exclude)
    start = _with_float_starts(start, select, exclude)
    plan = plan_parameters(
        start,
        select=select,
        exclude=exclude,
        bounds=bounds,
        scale=scale,
        transform=transform,
        tie=tie,
        caller="fit",
    )
    coordinates = Coordinates(plan.build)
    profiled = None if profile is None else chosen_entries(coordinates, start, profile)
    objective = Objective(
        "fit",
        coordinates,
        residuals=residuals,
        nll=nll,
        where=where,
        absolute_sigma=absolute_sigma,
    )
    with objective:
        point = objective.to_working(coordinates.point_at(plan))
        if objective.is_traced:
            return _fit_traced(objective, point, max_steps)
        best = _scipy.minimise(objective, point, objective.bounds, max_steps)
        if not best.analysis.converged:
            fix = "Start somewhere else, such as further inside the bounds"
            objective.require_finite(best.point, "the start", fix)
        elif profiled is not None:
            ends = intervals(objective, best, profiled, float(confidence), max_steps)
            return result_of(objective, best, ends, float(confidence))
        result = result_of(objective, best)
    if throw and not result.converged:
        raise RuntimeError(f"fit did not converge.\n\n{result}\n\n{_WHAT_TO_TRY}")
    return result


def _fit_traced(
    objective: Objective, start: jax.Array, max_steps: int
) -> Uncertainty[Any]:
    # optimistix is optional. The arrays that its import makes must not be traced.
    with jax.core.eval_context():
        from jarp_eqx._fitting._optimistix import minimise

    @jax.jit  # one program, also under a bare `vmap`
    def solve() -> Uncertainty[Any]:
        return result_of(objective, minimise(objective, start, max_steps))

    return solve()


def _with_float_starts(tree: _T, select: Selection, exclude: Selection) -> _T:
    """Make a floating array of each single number that only plain containers hold.

    That includes an integer scalar array, which is what jit makes of a Python int, and
    what `y.max()` is for counts. An integer that is not to be fitted stays as it is.
    """
    all_parts = parts(tree)
    is_plain = [True] * len(all_parts)  # whether all above it are plain containers
    for index, part in enumerate(all_parts[1:], 1):
        in_container = isinstance(all_parts[part.parent].value, dict | list | tuple)
        is_plain[index] = in_container and is_plain[part.parent]
    plain = [i for i, part in enumerate(all_parts) if is_plain[i] and part.is_leaf]
    integers = [i for i in plain if _is_whole(all_parts[i].value)]
    chosen = chosen_if_floats(
        all_parts, integers, select, exclude, "fit", is_inexact_leaf
    )
    for part in chosen:
        if np.ndim(part.value):
            if_meant = f" If integers are meant, pass exclude={part.path!r}."
            raise TypeError(
                f"fit: {shown(part.path)} is {array_type(part.value)}, and an array of "
                "integers would never move. To fit it, write 5.0 for 5, or cast it."
                + (if_meant if part.path else "")
            )
    chosen_paths = {part.path for part in chosen}
    floats = {
        index: _as_float(part.value)
        for index in plain
        if (part := all_parts[index]).path in chosen_paths
        or type(part.value) in (float, complex)
    }
    return with_changes(all_parts, floats, replace)


def _is_whole(value: PyTree) -> bool:
    return is_integer(value.dtype) if is_shaped(value) else type(value) is int


def _as_float(value: ArrayLike) -> ArrayLike:
    if isinstance(value, jax.core.Tracer):
        return value.astype(float)
    return on_device(np.asarray(value, complex if type(value) is complex else float))
