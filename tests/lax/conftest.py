import jax.numpy as jnp
import pytest

import jarp_eqx as jarp


@pytest.fixture
def untraceable():
    """Gives the same function, made impossible to trace."""

    def wrap(fn):
        def run(*args):
            int(jnp.zeros(()))
            return fn(*args)

        return run

    return wrap


@pytest.fixture(params=["compiled", "python"])
def wrap(request, untraceable):
    """Run a test on each path: a callback wrapped in this takes no other."""
    is_compiled = request.param == "compiled"
    with jarp.options(fallback="raise" if is_compiled else "silent"):
        yield (lambda fn: fn) if is_compiled else untraceable
