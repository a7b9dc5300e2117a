"""One call of a function, traced with marks. This uses JAX's less stable interfaces."""

import dataclasses
import functools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import cast

import jax
import jax.core
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, unmapped_aval
from jax.interpreters import ad
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import abstract
from jarp_eqx._core._contexts import Watch, checkpoint_mode
from jarp_eqx._core._skeleton import Skeleton
from jarp_eqx.trace._evaluator import Job, Rows, Visit, counts, evaluate, marks
from jarp_eqx.trace._site import WAYS_OUT, Site, out_of_reach
from jarp_eqx.tree._describe import diff
from jarp_eqx.tree._partition import partition


class MarkedProgram:
    """A call as a program, and what is known about its checkpoints before it runs.

    Attributes:
        sites: For each key, the form that all its values have, with the `vmap` axes.
        avals: For each key, JAX's types of those arrays, which hold their shardings.
        counts: For each key, how often it is met.
    """

    def __init__(self, call: functools.partial[PyTree], watch: Watch) -> None:
        self._watch = watch
        self._jaxpr, self._result = _trace(call, watch)
        self.sites: dict[Hashable, Site] = {}
        self.avals: dict[Hashable, list[jax.core.ShapedArray]] = {}
        for equation, _, place in marks(self._jaxpr.eqns, watch):
            if place:
                raise out_of_reach(equation.params["mark"], place)
            self._add(equation)
        self.counts = counts(self._jaxpr.eqns, watch)
        if missing := (watch.keys or set()) - self.counts.keys():
            raise _never_met(missing, call, watch)

    def _add(self, equation: JaxprEqn) -> None:
        avals = [var.aval.update(weak_type=False) for var in equation.outvars]
        site = equation.params["mark"].site
        site = dataclasses.replace(site, types=list(map(abstract, avals)))
        first = self.sites.setdefault(site.key, site)
        self.avals.setdefault(site.key, avals)
        if (first.static, first.types) == (site.static, site.types):
            return
        if difference := first.skeleton.inspect(
            first.types,
            lambda a: site.skeleton.inspect(site.types, lambda b: diff(a, b)),
        ):
            raise ValueError(
                f"{self._watch.tool}: the values of checkpoint {site.key!r} differ in "
                f"form (first vs later, with any vmap axes): {difference[0]}. Give "
                "each form its own key."
            )

    def run(
        self, visit: Visit, inputs: Rows, data: PyTree = None
    ) -> tuple[PyTree, Rows]:
        """Give the call's result, and the outputs of `visit`."""
        job = Job(self._watch, visit, data)
        results, outputs = evaluate(self._jaxpr, job, inputs, ())
        return self._result.fill(list(map(_as_jax, results))), outputs

    def zeros(self) -> Rows:
        """A zero for each element of each value. One with no gradient is a `False`."""
        return Rows(
            (key, [_zeros(self.counts[key], aval) for aval in avals])
            for key, avals in self.avals.items()
        )

    def as_trees(self, rows: Rows) -> dict[Hashable, PyTree]:
        return {key: site.skeleton.fill(rows[key]) for key, site in self.sites.items()}


def _as_jax(array: Array) -> Array:
    """A program holds its constants in a type that is no `jax.Array`."""
    return array if array.dtype == jax.dtypes.float0 else jnp.asarray(array)


def _zeros(count: int, aval: jax.core.ShapedArray) -> Array:
    if jnp.issubdtype(aval.dtype, jnp.inexact):
        # JAX's type holds the sharding, which the gradient takes on.
        return ad.zeros_like_aval(unmapped_aval(count, 0, aval))
    return jnp.zeros((count, *aval.shape), bool)


def _trace(call: functools.partial[PyTree], watch: Watch) -> tuple[Jaxpr, Skeleton]:
    skeletons = []

    def on_arrays() -> Sequence[Array]:
        arrays, static = partition(call())
        skeletons.append(static.skeleton)
        return arrays

    functools.update_wrapper(on_arrays, call.func, updated=())  # JAX's errors name it
    mode = checkpoint_mode.value
    try:
        with checkpoint_mode(mode._replace(watches=(*mode.watches, watch))):
            # JAX 0.10 has a second class for a program with its constants.
            return cast(Jaxpr, jax.make_jaxpr(on_arrays)()), skeletons.pop()
    except jax.errors.JAXTypeError as error:
        error.add_note(
            f"trace.{watch.tool} traces its function, as jit does. For code that needs "
            "concrete values, use the blocks trace.collect and trace.inject."
        )
        raise
    except Exception as error:
        # That is how JAX refuses to batch a mark's effect.
        found = re.match(
            r".*IO effects? not supported in .*(cond|while_loop)", str(error)
        )
        if found is None or watch.tool == "keys":
            raise
        which = "" if watch.keys is None else f" ({_listed(watch.keys)})"
        raise RuntimeError(
            f"{watch.tool} cannot reach a checkpoint{which} that is inside "
            f"`{found[1]}` under vmap. {WAYS_OUT}"
        ) from error


def _listed(keys: Iterable[Hashable]) -> str:
    return ", ".join(sorted(map(repr, keys)))


def _never_met(
    missing: Iterable[Hashable], call: functools.partial[PyTree], watch: Watch
) -> ValueError:
    # Checkpoints that were not asked for left no mark, so it takes another trace.
    everything = Watch.new("keys", ..., None)
    met: dict[Hashable, set[Hashable]] = {}
    for equation, *_ in marks(_trace(call, everything)[0].eqns, everything):
        site = equation.params["mark"].site
        met.setdefault(site.collection, set()).add(site.key)
    groups = [
        _listed(keys) + ("" if name is None else f" in collection={name!r}")
        for name, keys in met.items()
    ]
    where = "" if watch.collection is None else f" in collection={watch.collection!r}"
    return ValueError(
        f"{watch.tool}: no checkpoint{where} has the key {_listed(missing)}. "
        f"The function met {'; '.join(groups) or 'no checkpoint'}."
    )
