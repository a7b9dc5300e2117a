"""`uncertainty`: the errors of a fit that any solver has found."""

from collections.abc import Callable
from typing import TypeVar

import jax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jarp_eqx._fitting._objective import Objective
from jarp_eqx._fitting._result import Uncertainty, result_of
from jarp_eqx._parameters._builder import Builder
from jarp_eqx._parameters._coordinates import Coordinates

_T = TypeVar("_T")


def uncertainty(
    build: Builder[_T],
    best: PyTree,
    /,
    *,
    residuals: Callable[[_T], PyTree] | None = None,
    nll: Callable[[_T], ArrayLike] | None = None,
    where: PyTree = None,
    absolute_sigma: bool = False,
) -> Uncertainty[_T]:
    """Give the standard errors of a fit, in natural units, from exact derivatives.

    Any solver may have found the fit. For many fits, call this inside `jax.vmap`.
    The function is traced, so branch on a fitted value with `jnp.where`, not `if`.

    Args:
        build: The builder from [`parameters`][jarp_eqx.parameters]. It may have 5,000
            free and tied entries at most, which are real, and float32 or float64.
        best: The fitted `params`.
        residuals: A function of the model that gives the array, or tree of arrays,
            whose squares are summed. JAX must be able to differentiate it in forward
            mode. Every residual is a data point, and a complex one is two.
        nll: In place of `residuals`, a function of the model that gives the negative
            log-likelihood. That is the sum over the data, and not the mean.
        where: Bools like the residuals, with `True` for those that are data. The others
            may be NaN. The mask may be traced, and broadcasts to its residuals.
        absolute_sigma: Whether the residuals are already divided by the true noise.
            Otherwise the noise is estimated from them, as in SciPy's `curve_fit`.

    Raises:
        ValueError: If the function or its derivative is not finite, or if there are too
            few residuals to estimate the noise. Under jit or vmap, a fit that is not
            finite gets NaN errors and is not `ok`, so that the others go on.

    Examples:
        >>> y = jnp.array([4.9, 5.3, 5.0, 4.8])
        >>> params, build = jarp.parameters({"mean": y.mean()})
        >>> jarp.uncertainty(build, params, residuals=lambda m: m["mean"] - y)
        name  value  stderr
        mean   5.00    0.11
        reduced χ²: 0.0467, degrees of freedom: 3
    """
    if not isinstance(build, Builder):
        raise TypeError(
            "uncertainty takes the builder from jarp.parameters and then the fitted "
            f"params; got a {type(build).__name__} first."
        )
    coordinates = Coordinates(build)
    objective = Objective(
        "uncertainty",
        coordinates,
        residuals=residuals,
        nll=nll,
        where=where,
        absolute_sigma=absolute_sigma,
    )
    with objective:
        point, resolution = objective.to_working(coordinates.point_of(best))
        if objective.is_traced:

            @jax.jit  # one program, also under a bare `vmap`
            def analyse() -> Uncertainty[_T]:
                found = objective.analyse(point, resolution=resolution)
                return result_of(objective, found)

            return analyse()
        found = objective.analyse(point, resolution=resolution)
        if not found.analysis.converged:
            fix = "See whether the solver has diverged"
            objective.require_finite(point, "`best`", fix)
        return result_of(objective, found)
