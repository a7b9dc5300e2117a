"""Small functions with a checkpoint, which the tests of `trace` share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jarp_eqx as jarp
from jarp_eqx.trace import checkpoint, collect

JITS = pytest.mark.parametrize("jit", [lambda f: f, jax.jit, jarp.filter_jit])


X = jnp.arange(3.0)


def mark(value):
    return checkpoint(value, key="h")


def square(x):
    h = mark(x + 1)
    return h * h


def doubling(x):
    return jax.lax.scan(lambda c, _: (2 * mark(c), None), x, length=3)[0]


def recorded(fn, *args):
    with collect() as got:
        fn(*args)
    return [np.asarray(value).tolist() for value in got.get("h", [])]
