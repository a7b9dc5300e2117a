"""`fold`: evaluate at trace time."""

from collections.abc import Iterator

import jax
import jax.core

from jarp_eqx._internals import is_tracing
from jarp_eqx.trace._blocks import block


@block
def fold() -> Iterator[None]:
    """Evaluate the block at trace time, so that its results can steer Python code.

    Outside tracing it does nothing.

    Raises:
        jax.errors.JAXTypeError: If the block computes with a traced value.

    Examples:
        >>> @jax.jit
        ... def head(x):
        ...     with jarp.trace.fold():
        ...         count = int(jnp.sqrt(4.0))
        ...     return x[:count]
        >>> head(jnp.arange(5))
        Array([0, 1], dtype=int32)
    """
    if not is_tracing():
        yield
        return
    try:
        with jax.core.eval_context():
            yield
    except jax.errors.UnexpectedTracerError as error:  # JAX takes it for a leak
        raise jax.errors.JAXTypeError(
            "A traced value was used inside jarp.trace.fold(), which evaluates at "
            "trace time and so needs concrete values. Move that computation out of "
            "the block, or pass the value as metadata."
        ) from error
