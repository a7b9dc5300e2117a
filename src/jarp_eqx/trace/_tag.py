"""`tag` and `tagged`: label equations, and find them again."""

import contextlib
import re
from collections.abc import Hashable, Iterator

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jarp_eqx._core._metadata import is_hashable
from jarp_eqx._text import described, short
from jarp_eqx.trace._blocks import block


class _ScopeName(str):
    """A name for JAX's name stack that carries its tag, and so needs no registry."""

    tag: Hashable


@block
def tag(*tags: Hashable) -> Iterator[None]:
    """Tag the equations that are built inside the block.

    Nested blocks add up. Each tag also shows as a scope in JAX's profiler.

    Examples:
        >>> def f(x):
        ...     with jarp.trace.tag("wave"):
        ...         y = jnp.sin(x)
        ...     return -y
        >>> for equation, tags in jarp.trace.tagged(jax.make_jaxpr(f)(1.0)):
        ...     print(equation.primitive, set(tags))
        sin {'wave'}
        neg set()
    """
    with contextlib.ExitStack() as scopes:
        for value in tags:
            if not is_hashable(value):
                raise TypeError(f"A tag must be hashable, got {described(value)}.")
            text = value if isinstance(value, str) else short(value)
            name = _ScopeName(re.sub(r"[^\w.\-]+", "_", text) or "_")
            name.tag = value
            scopes.enter_context(jax.named_scope(name))
        yield


def _tagged(
    jaxpr: Jaxpr, outer: frozenset[Hashable]
) -> Iterator[tuple[JaxprEqn, frozenset[Hashable]]]:
    for equation in jaxpr.eqns:
        names = (scope.name for scope in equation.source_info.name_stack.stack)
        tags = outer.union(name.tag for name in names if isinstance(name, _ScopeName))
        yield equation, tags
        for inner in jaxprs_in_params(equation.params):
            yield from _tagged(inner, tags)


def tagged(
    jaxpr: Jaxpr,
) -> Iterator[tuple[JaxprEqn, frozenset[Hashable]]]:
    """Yield each equation with its [`tag`][jarp_eqx.trace.tag]s, nested programs too.

    Examples:
        >>> [tags for _, tags in jarp.trace.tagged(jax.make_jaxpr(jnp.sin)(1.0))]
        [frozenset()]
    """
    if not hasattr(jaxpr, "eqns"):
        raise TypeError(
            "tagged takes the result of jax.make_jaxpr(f)(x), or the first result of "
            f"filter_make_jaxpr(f)(x); got {described(jaxpr)}."
        )
    return _tagged(jaxpr, frozenset())
