"""Choose a path for one control-flow call: staged, compiled, or Python."""

from collections.abc import Callable
from typing import Any

from jarp_eqx._tracing import is_staging, is_tracing, jit_is_disabled
from jarp_eqx._transforms._fallback import as_seen_by_jax, with_fallback
from jarp_eqx._transforms._program import plain_program
from jarp_eqx.lax._boundary import traced_mask
from jarp_eqx.tree._data import flatten
from jarp_eqx.tree._skeleton import split_leaves


def dispatch(
    name: str,
    in_jax: Callable[[Any, Any], Any],
    in_python: Callable[[Any, Any], Any],
    settings: Any,
    operands: Any,
) -> Any:
    """Run `in_jax(settings, operands)`, or failing that `in_python` on the same.

    `settings` holds the callbacks and options. Its Python numbers stay static.
    """
    leaves, treedef = flatten((in_jax, (settings, operands), {}))
    traced = traced_mask(operands)
    in_settings = leaves[: len(leaves) - len(traced)]
    arrays, skeleton = split_leaves(
        leaves, treedef, [False] * len(in_settings) + traced
    )
    program = plain_program(skeleton, in_settings)

    def compiled() -> Any:
        if is_staging():  # JAX must see constants as they are, to give its equations
            return in_jax(settings, operands)
        return program.run(arrays, skeleton.roles)

    def python() -> Any:
        return in_python(*as_seen_by_jax((settings, operands)))

    if jit_is_disabled() and not is_tracing():
        return python()
    return with_fallback(name, program, arrays, compiled, python)
