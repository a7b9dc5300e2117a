"""Marked classes that a new process can import. Stored pickles name them."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

import jarp_eqx as jarp


@jarp.define
class Layer:
    weight: Float[Array, "out inputs"] = jarp.array()
    bias: Float[Array, " out"] = jarp.array()
    name: str = jarp.static(default="layer")
    activation: Callable = jarp.auto(default=jax.nn.relu)
    gain: Float[Array, ""] | float = jarp.auto(default=1.0)

    def __call__(self, x):
        return self.gain * self.activation(self.weight @ x + self.bias)


class Plain(eqx.Module):
    x: Array = jarp.array(default=1.0)
    meta: object = jarp.static(default="m")
    either: object = jarp.auto(default=None)


@jarp.frozen_static
class Config:
    steps: int = 3
    axes: tuple[str, ...] = ("x",)


@jarp.filter_jit
def double(x):
    return 2 * x


def layer(**changes):
    return Layer(jnp.arange(6.0).reshape(2, 3) / 8, [0.5, -0.5], **changes)
