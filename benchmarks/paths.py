"""How the functions that work by path, and those on batches, grow with a tree."""

import jax
import numpy as np
from jaxtyping import Array, Float
from timing import growth

import jarp_eqx as jarp


class Layer(jarp.Module):
    weight: Float[Array, " n"] = jarp.array()
    bias: Float[Array, " n"] = jarp.array()
    heads: int = jarp.static(default=2)


def _layers(count):
    return [Layer(x, x) for x in jax.device_put(list(np.ones((count, 2), "f4")))]


def by_path():
    calls = {
        "`mask`": lambda tree: jarp.tree.mask(tree, "**.weight"),
        "`find`": lambda tree: jarp.tree.find(tree, "**.bias"),
        "`replace`": lambda tree: jarp.replace(tree, {"*.heads": 4}),
        "`state_dict`": jarp.state_dict,
    }
    for case, call in calls.items():

        def prepare(leaves, call=call):
            tree = _layers(leaves // 2)
            return lambda: call(tree) and None

        growth(case, prepare, 300, 3000, "leaves")


def many_rules():
    def prepare(leaves):
        tree = [{"x": np.ones(1, "f4")} for _ in range(leaves)]
        rules = [f"{i}.*" for i in range(leaves)]
        return lambda: jarp.tree.mask(tree, rules) and None

    growth("a pattern for each leaf", prepare, 1000, 10_000, "leaves")


def batches():
    def stacking(count):
        members = _layers(count)
        return lambda: jarp.tree.stack(members)

    def unstacking(count):
        batch = jarp.tree.stack(_layers(count))
        return lambda: jarp.tree.unstack(batch)[-1]

    growth("`stack`", stacking, 100, 1000, "modules")
    growth("`unstack`", unstacking, 100, 1000, "modules")
