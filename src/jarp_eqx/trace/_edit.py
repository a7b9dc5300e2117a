"""An edit of `patch`, traced to a program. This uses JAX's less stable interfaces."""

import itertools
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Literal, Var
from jaxtyping import Array, PyTree

from jarp_eqx._core._metadata import fingerprint
from jarp_eqx._transforms._errors import posing_as
from jarp_eqx.trace._fit import Replacement
from jarp_eqx.trace._site import Site, wrap_key


@jax.tree_util.register_static
class Edit:
    """What an edit computes, apart from the arrays that it closes over.

    To know an edit by its function would miss a variable that has changed, and would
    compile again for each new lambda. So it is traced on every call, and two edits
    are equal when their operations are.
    """

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._jaxpr, self._key = jaxpr, _operations(jaxpr)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Edit) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __call__(self, *operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(self._jaxpr, (), *operands)


def _operations(jaxpr: Jaxpr) -> Hashable:
    defined = itertools.chain(jaxpr.invars, *(e.outvars for e in jaxpr.eqns))
    numbers = {var: number for number, var in enumerate(defined)}

    def names(atoms: Sequence[Var | Literal]) -> Hashable:
        return tuple(
            (
                a.aval,
                np.asarray(a.val).tobytes() if isinstance(a, Literal) else numbers[a],
            )
            for a in atoms
        )

    steps = ((e.primitive, names(e.invars), fingerprint(e.params)) for e in jaxpr.eqns)
    return names(jaxpr.invars), *steps, names(jaxpr.outvars)


def trace_edit(
    edit: Callable[[PyTree, Array], PyTree],
    site: Site,
    avals: Sequence[jax.core.ShapedArray],
) -> tuple[Edit, list[Array]]:
    """Give the edit and what it closes over, which it takes before `n` and arrays."""

    def on_arrays(n: Array, *arrays: Array) -> list[Array]:
        new = Replacement(edit(site.skeleton.fill(arrays), n))
        fitted = new.fit(site, f"patch: the result of the edit for {site.key!r}")
        return list(map(wrap_key, fitted, site.types))

    types = [jax.ShapeDtypeStruct((), jnp.int32), *avals]
    names = ["n", *(f"value (its array {i})" for i in range(len(avals)))]
    try:
        traced = jax.make_jaxpr(posing_as(edit, on_arrays, names))(*types)
    except jax.errors.JAXTypeError as error:
        error.add_note(
            f"The edit for {site.key!r} gets a traced value and a traced `n`. Choose "
            "with jnp.where(n == 1, new, value), and index only JAX arrays with `n`."
        )
        raise
    closed_over = list(traced.consts)

    def on_all(consts: list[Array], *operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(traced.jaxpr, consts, *operands)

    return Edit(jax.make_jaxpr(on_all)(closed_over, *types).jaxpr), closed_over
