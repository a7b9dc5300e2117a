"""Choose a path for one control-flow call: staged, compiled, or Python."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from jarp_eqx._tracing import is_staging, is_tracing, jit_is_disabled
from jarp_eqx._transforms._fallback import as_seen_by_jax, cause_of, with_fallback
from jarp_eqx._transforms._program import bound_methods, find_program, run_call
from jarp_eqx._transforms._signature import named
from jarp_eqx.lax._boundary import is_number, traced_mask
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._skeleton import split_leaves

_Settings = TypeVar("_Settings")
_Operands = TypeVar("_Operands")


def _trace_callbacks(
    in_jax: Callable[[_Settings, PyTree], PyTree], settings: _Settings, operands: PyTree
) -> PyTree:
    """Leave the numbers in modules static, unless the callbacks then fail.

    Code written for `jax.lax`, which traces them all, may say `~state.done`.
    """
    try:
        return in_jax(settings, operands)
    except Exception as error:
        leaves, treedef = flatten(operands)
        pairs = zip(leaves, traced_mask(operands), strict=True)
        if cause_of(error) or all(traced or not is_number(x) for x, traced in pairs):
            raise
        with contextlib.suppress(Exception):  # the first error is the one to show
            arrays = [jnp.asarray(x) if is_number(x) else x for x in leaves]
            return in_jax(settings, treedef.unflatten(arrays))
        raise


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
    leaves, treedef = flatten((_trace_callbacks, (in_jax, settings, operands), {}))
    traced = traced_mask(operands)
    in_settings = leaves[: len(leaves) - len(traced)]
    arrays, skeleton = split_leaves(
        leaves, treedef, [False] * len(in_settings) + traced
    )
    program = find_program(
        skeleton,
        dispatch,
        lambda: jax.jit(named(lambda *xs: run_call(*xs), wrapper.__name__)),
        only_for=bound_methods(in_settings),
    )

    def compiled() -> PyTree:
        # While staging, JAX must see constants as they are, to give its own equations.
        if jax_traces_anew or is_staging():
            return _trace_callbacks(in_jax, settings, operands)
        return program.run(arrays, skeleton.metadata, skeleton.roles.has_numpy)

    return with_fallback(wrapper, program, arrays, compiled, python)
