"""Choose a path for one control-flow call: staged, compiled, or Python."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jaxtyping import PyTree

from jarp_eqx._tracing import is_staging, is_tracing, jit_is_disabled
from jarp_eqx._transforms._fallback import as_seen_by_jax, with_fallback
from jarp_eqx._transforms._program import bound_methods, find, run_call
from jarp_eqx._transforms._signature import named
from jarp_eqx.lax._boundary import traced_mask
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._skeleton import split_leaves

_Settings = TypeVar("_Settings")
_Operands = TypeVar("_Operands")


def dispatch(
    wrapper: Callable[..., Any],
    in_jax: Callable[[_Settings, _Operands], PyTree],
    in_python: Callable[[_Settings, _Operands], PyTree],
    settings: _Settings,
    operands: _Operands,
    *,
    jax_traces_anew: bool = False,
) -> PyTree:
    """Run `in_jax(settings, operands)`, or failing that `in_python` on the same.

    `settings` holds the callbacks and options; its Python numbers stay static. Outside
    jit a cached program runs, except where `jax.lax` would trace the callbacks anew:
    we are never staler than JAX.
    """

    def python() -> PyTree:
        return in_python(*as_seen_by_jax((settings, operands)))

    if jit_is_disabled() and not is_tracing():
        return python()
    leaves, treedef = flatten((in_jax, (settings, operands), {}))
    traced = traced_mask(operands)
    in_settings = leaves[: len(leaves) - len(traced)]
    arrays, skeleton = split_leaves(
        leaves, treedef, [False] * len(in_settings) + traced
    )
    program = find(
        skeleton,
        dispatch,
        lambda: jax.jit(named(lambda *xs: run_call(*xs), wrapper.__name__)),
        only_for=bound_methods(in_settings),
    )

    def compiled() -> PyTree:
        # While staging, JAX must see constants as they are, to give its own equations.
        if jax_traces_anew or is_staging():
            return in_jax(settings, operands)
        return program.run(arrays, skeleton.metadata, skeleton.roles.has_numpy)

    return with_fallback(wrapper, program, arrays, compiled, python)
