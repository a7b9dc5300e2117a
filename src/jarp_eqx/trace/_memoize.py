"""`memoize`: do identical work once."""

from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.core
import numpy as np
from jax.extend.core import Primitive
from jaxtyping import Array, PyTree

from jarp_eqx._core._arrays import is_deleted
from jarp_eqx._core._contexts import Params
from jarp_eqx._core._metadata import fingerprint
from jarp_eqx.trace._blocks import block

# They have no effect to show for it, yet each call gives something new.
_NEVER_MERGED = {"copy", "rng_uniform", "empty", "empty2", "empty_ref", "new_ref"}


def _operand_key(operand: object) -> Hashable | None:
    if isinstance(operand, jax.Array | jax.core.Tracer):
        return id(operand)
    if isinstance(operand, np.ndarray | np.generic):  # it may be changed in place
        return jax.typeof(operand), operand.tobytes()
    if isinstance(operand, int | float | complex):
        return jax.typeof(operand), fingerprint(operand)
    return None


def _is_pure(primitive: Primitive, operands: Sequence[Array], params: Params) -> bool:
    if primitive.name in _NEVER_MERGED or any(params.get("donated_invars", ())):
        return False
    avals = list(map(jax.typeof, operands))
    try:
        results, effects = primitive.abstract_eval(*avals, **params)
    except Exception:  # binding it will report the error, if there is one
        return False
    avals += results if primitive.multiple_results else [results]
    return not effects and all(isinstance(a, jax.core.ShapedArray) for a in avals)


@block
def memoize() -> Iterator[None]:
    """Run or stage identical primitive calls on identical operands only once.

    Effects and checkpoints are never merged. The block sees the calls made in it
    directly: a function that JAX traces by itself, such as a jitted one or a loop
    body, counts as one call unless it has a block of its own. Composites and functions
    with custom derivatives are not merged.

    Examples:
        >>> def f(x):
        ...     with jarp.trace.memoize():
        ...         return jnp.sin(x) + jnp.sin(x)
        >>> [str(equation.primitive) for equation in jax.make_jaxpr(f)(1.0).eqns]
        ['sin', 'add']
    """
    from jarp_eqx.trace._interpreter import Interpreter, interpreting

    # The operands are kept beside the results, so that their ids stay theirs.
    memo: dict[Hashable, tuple[PyTree[Array], Sequence[Array]]] = {}

    def handle(
        trace: Interpreter,
        primitive: Primitive,
        operands: Sequence[Array],
        params: Params,
    ) -> PyTree[Array]:
        keys = tuple(map(_operand_key, operands))
        device = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
        key = primitive, keys, fingerprint(params), device
        if key in memo:
            result, _ = memo[key]
            if not any(map(is_deleted, jax.tree.leaves(result))):
                return list(result) if primitive.multiple_results else result
        result = trace.forward(primitive, operands, params)
        if None not in keys and _is_pure(primitive, operands, params):
            memo[key] = (
                (tuple(result) if primitive.multiple_results else result),
                operands,
            )
        return result

    try:
        with interpreting(handle):
            yield
    finally:
        memo.clear()
