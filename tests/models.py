"""Marked classes that a new process can import. Stored pickles name them."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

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


class Block(jarp.Module):
    attn: eqx.nn.Linear
    gain: Float[Array, " d"] = jarp.array()
    heads: int = jarp.static(default=2)
    scale: float = jarp.auto(default=0.125)
    drop: Callable = jarp.auto(default=eqx.nn.Dropout(0.5))

    def __check_init__(self):
        if len(self.gain) % self.heads:
            raise ValueError("heads must divide the width")


class Net(jarp.Module):
    blocks: list[Block]
    head: eqx.nn.Linear
    steps: Int[Array, ""] = jarp.array(default=0)
    config: Config = jarp.static(default=Config())


def net(seed=0, **block):
    *keys, key = jax.random.split(jax.random.key(seed), 3)
    blocks = [Block(eqx.nn.Linear(4, 4, key=k), jnp.ones(4), **block) for k in keys]
    return Net(blocks, eqx.nn.Linear(4, 1, key=key))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    data: object
    meta: object = dataclasses.field(metadata={"static": True})


class Mesh(jarp.Module):
    x: Float[Array, "n 2"] = jarp.array()
    k: Float[Array, " m"] = jarp.array()


@jarp.define
class Decay:
    amplitude: Float[Array, ""] = jarp.array(bounds=(0, None), default=1.0)
    fraction: Float[Array, ""] = jarp.array(bounds=(0, 1), default=0.5)
    offset: Float[Array, ""] = jarp.array(trainable=False, default=0.0)

    def __call__(self, t):
        return self.amplitude * self.fraction**t + self.offset


@jarp.filter_jit
def double(x):
    return 2 * x


def layer(**changes):
    return Layer(jnp.arange(6.0).reshape(2, 3) / 8, [0.5, -0.5], **changes)


class Softplus(eqx.Module):
    floor: Array

    def __call__(self, u):
        return self.floor + jax.nn.softplus(u)

    def inv(self, x):
        return jnp.log(jnp.expm1(x - self.floor))

    def log_abs_det_jacobian(self, u, x):
        return jax.nn.log_sigmoid(u)


def half_of_the_first(tree):
    return tree["decays"][0].fraction / 2


def fit(*others):
    """A builder with every option."""
    decays = [Decay(2, 0.5, offset=3), Decay()]
    tree = {"decays": decays, "mesh": Mesh([[1, 2]], [5, 6]), "f": jax.nn.relu}
    tree["others"] = *others, jnp.ones(1, "bfloat16"), np.arange(2)
    return jarp.parameters(
        tree,
        exclude="mesh.k[0]",
        scale={"mesh.k": 2},
        transform={"mesh.x": Softplus(jnp.float32(0.5))},
        tie={"**.amplitude": "decays.0.amplitude", "**.1.fraction": half_of_the_first},
    )
