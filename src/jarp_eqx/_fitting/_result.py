"""`Uncertainty`: a fit with its errors, or a batch of such fits."""

from collections.abc import Callable, Container, Sequence
from typing import Any, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from jarp_eqx._fitting import _spread
from jarp_eqx._fitting._coordinates import (
    Coordinates,
    by_path,
    derivatives,
    entry_names,
    tangent_sizes,
)
from jarp_eqx._fitting._report import Report
from jarp_eqx._fitting._spread import Errors, Spread, Verdict
from jarp_eqx._fitting._trials import Trials, find_drifts
from jarp_eqx._parameters._builder import Builder
from jarp_eqx._partition._arrays import AnyArray, gathered, has_tracers, is_concrete
from jarp_eqx._text import described

_T = TypeVar("_T")
_R = TypeVar("_R")


class Uncertainty(eqx.Module, Generic[_T]):
    """What [`uncertainty`][jarp_eqx.uncertainty] gives: a fit with its errors.

    It prints as a table. It is a PyTree of arrays, so `jax.vmap` gives a batch of fits,
    where every array has the batch axes in front. `jarp.tree.take` picks one out.

    An error is infinite if the data do not determine the value, and NaN if the value is
    pressed against a bound. The other errors are those with such a value held there.

    Attributes:
        correlation: A row and a column for each of the `names`. They are NaN for an
            entry that has no finite error.
        converged: Whether the fit is at a minimum: a Newton step would move it by less
            than a tenth of a standard error.
        reduced_chi2: The sum of squared residuals for each degree of freedom. It is
            NaN for a likelihood.
    """

    correlation: Array
    converged: Array
    reduced_chi2: Array
    _stderr: Array  # in the order of `names`, which a dict would lose under jit
    _at_bound: Array
    _build: Builder[_T]
    _best: dict[str, Array]
    _point: Array  # the fit, with what is pressed against a bound exactly on it
    _spread: Spread
    _trials: Trials

    def _for_each_fit(self, function: Callable[["Uncertainty[_T]"], _R]) -> _R:
        for _ in self.converged.shape:
            function = eqx.filter_vmap(function)
        return function(self)

    @property
    def model(self) -> _T:
        """The fitted model, `build(best)`."""
        return self._for_each_fit(lambda fit: fit._build(fit._best))

    @property
    def names(self) -> list[str]:
        """A name such as `"k[1]"` for each free or tied entry, in the model's order."""
        of_arrays = entry_names(self._build._recipe).values()
        return [name for names in of_arrays for name in names]

    @property
    def stderr(self) -> dict[str, Array]:
        """The standard errors of each free or tied array, by its path in the model.

        They are 0 for the fixed entries of an array that is only partly free.
        """
        return by_path(self._build._recipe, self._stderr)

    @property
    def at_bound(self) -> dict[str, Array]:
        """For the same arrays, which entries are pressed against a bound."""
        return by_path(self._build._recipe, self._at_bound)

    @property
    def covariance(self) -> AnyArray:
        """A row and a column for each of the `names`.

        Outside jit it is a NumPy array of float64, since the square of an error may not
        fit float32.
        """
        stderr, correlation = self._stderr, self.correlation
        xp: Any = jnp
        if not has_tracers((stderr, correlation)):
            xp = np
            stderr, correlation = (
                gathered(x).astype(float) for x in (stderr, correlation)
            )
        with np.errstate(invalid="ignore"):
            products = stderr[..., :, None] * stderr[..., None, :]
            is_diagonal = np.broadcast_to(
                np.eye(stderr.shape[-1], dtype=bool), products.shape
            )
            return xp.where(
                is_diagonal | (products == 0), products, correlation * products
            )

    def propagate(self, function: Callable[[_T], _R], /) -> tuple[_R, _R]:
        """Give the value and the standard error of any function of the model.

        The error is that of a linear approximation. For a batch, the function is mapped
        over the fits.

        Args:
            function: Takes one model, and gives a real array or a tree of them.

        Examples:
            >>> y = jnp.array([4.9, 5.3, 5.0, 4.8])
            >>> params, build = jarp.parameters({"side": y.mean()})
            >>> fit = jarp.uncertainty(build, params, residuals=lambda m: m["side"] - y)
            >>> area, stderr = fit.propagate(lambda m: m["side"] ** 2)
            >>> print(f"{area:.1f} ± {stderr:.1f}")
            25.0 ± 1.1
        """
        return self._for_each_fit(lambda fit: fit._propagate(function))

    def _propagate(self, function: Callable[[_T], _R]) -> tuple[_R, _R]:
        space = Coordinates(self._build)
        values, treedef = jax.tree.flatten(function(self.model))
        # A function that forgot its `return` gives no leaves, so refuse its `None`.
        values = list(map(_real_array, values or [None]))

        def flat(point: Array) -> Array:
            leaves = jax.tree.leaves(function(space.model(point)))
            return jnp.concatenate(
                [jnp.asarray(x, space.dtype).ravel() for x in leaves]
            )

        sizes = [value.size for value in values]
        whole = _errors(flat, sum(sizes), self._point, self._spread, self._trials)
        pieces = jnp.split(whole.stderr, np.cumsum(sizes)[:-1])
        errors = [
            # The logarithm of a negative number has a derivative, but no error.
            jnp.where(jnp.isnan(value), jnp.nan, x.reshape(value.shape))
            for x, value in zip(pieces, values, strict=True)
        ]
        return treedef.unflatten(values), treedef.unflatten(errors)

    def _report(self) -> Report:
        def values(fit: Uncertainty[_T]) -> Array:
            build, space = fit._build, Coordinates(fit._build)
            return space.entries(
                build._with_ties(build._untied(fit._best), checks_values=False)
            )

        recipe = self._build._recipe
        names = entry_names(recipe)

        def is_among(paths: Container[str]) -> list[bool]:
            return [path in paths for path, own in names.items() for _ in own]

        return Report(
            names=self.names,
            is_tied=is_among(recipe.origins),
            is_hidden=is_among(recipe.hidden),
            values=gathered(self._for_each_fit(values)),
            stderr=gathered(self._stderr),
            at_bound=gathered(self._at_bound),
            correlation=gathered(self.correlation),
            converged=gathered(self.converged),
            reduced_chi2=gathered(self.reduced_chi2),
        )

    def to_dict(self) -> dict[str, Sequence[Any]]:
        """Give the results as columns for `pandas.DataFrame`, unrounded.

        One fit has a row for each of the `names`, with the columns `name`, `value`,
        `stderr`, `at_bound` and `converged`. A batch has a row for each fit. Its
        columns are `converged` and `reduced_chi2`, and for each name such as `k`, the
        three columns `k`, `k.stderr` and `k.at_bound`.
        """
        return self._report().to_dict()

    def _has_values(self) -> bool:
        return is_concrete(self.converged) or isinstance(
            self.converged, np.ndarray | np.generic
        )

    def __repr__(self) -> str:
        if not self._has_values():
            return f"Uncertainty({len(self.names):,} entries, without values)"
        return self._report().text()

    def _repr_html_(self) -> str | None:
        return self._report().html() if self._has_values() else None


def _real_array(value: object) -> Array:
    is_numbers = eqx.is_array(value) or isinstance(value, float)
    if is_numbers and jnp.issubdtype(jnp.result_type(value), jnp.floating):
        return jnp.asarray(value)
    raise TypeError(
        f"propagate takes a function that gives real floating arrays; got "
        f"{described(value)}. Of a complex value, give the real and imaginary parts."
    )


def _errors(
    function: Callable[[Array], Array],
    size: int,
    point: Array,
    spread: Spread,
    trials: Trials,
) -> Errors:
    rows = derivatives(function, point, tangent_sizes(point), size)
    drifts = find_drifts(function, rows, spread, trials)
    return _spread.propagate(spread, rows, drifts)


def result_of(
    space: Coordinates, best: PyTree, point: Array, verdict: Verdict, trials: Trials
) -> Uncertainty[Any]:
    def entries(point: Array) -> Array:
        return space.entries(space.arrays(point))

    size = sum(map(len, space.reported.values()))
    errors = _errors(entries, size, point, verdict.spread, trials)
    if space.is_transformed.any():
        is_stuck = space.is_stuck(point)
        stderr = jnp.where(is_stuck, jnp.nan, errors.stderr)
        errors = errors._replace(stderr=stderr, at_bound=errors.at_bound | is_stuck)
    checked = space.build._by_path(best)
    return Uncertainty(
        _stderr=errors.stderr,
        _at_bound=errors.at_bound,
        correlation=_spread.correlations(errors),
        converged=verdict.converged,
        reduced_chi2=verdict.reduced_chi2,
        _build=space.build,
        _best={key: checked[path] for path, key in space.recipe.keys.items()},
        _point=point,
        _spread=verdict.spread,
        _trials=trials,
    )
