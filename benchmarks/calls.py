"""Warm calls of `filter_jit`, and the cost of marked classes."""

import beartype
import equinox as eqx
import jax
import jax.numpy as jnp
import liblaf.jarp
import numpy as np
from jaxtyping import Array, Float, jaxtyped
from timing import compare

import jarp_eqx as jarp


def _jit_case(case, fn, args):
    arrays, static = jarp.tree.partition(args)
    bare = jax.jit(
        lambda *xs: jarp.tree.partition(fn(*jarp.tree.combine(xs, static)))[0]
    )
    ours, equinox, peer = (m.filter_jit(fn) for m in (jarp, eqx, liblaf.jarp))
    contenders = {
        "ours": lambda: ours(*args),
        "liblaf-jarp": lambda: peer(*args),
        "`eqx.filter_jit`": lambda: equinox(*args),
        "`jax.jit`, arrays alone": lambda: bare(*arrays),
    }
    compare(case, contenders)


def _alternating_case(model, x):
    def both(library):
        f = library.filter_jit(lambda model, x, mode: model(x))
        return lambda: (f(model, x, "train"), f(model, x, "test"))

    libraries = {"ours": jarp, "liblaf-jarp": liblaf.jarp, "`eqx.filter_jit`": eqx}
    contenders = {name: both(library) for name, library in libraries.items()}
    compare("`filter_jit`, the MLP in two modes by turns", contenders)


def filter_jit():
    x = jnp.ones(4)
    _jit_case("`filter_jit`, an array and a string", lambda x, _: x + 1, (x, "a"))
    mlp = eqx.nn.MLP(4, 4, 4, 19, key=jax.random.key(0))
    _jit_case("`filter_jit`, 20-layer MLP", lambda model, x: model(x), (mlp, x))
    _alternating_case(mlp, x)
    tree = {f"a{i}": x + i for i in range(100)} | {f"s{i}": str(i) for i in range(100)}
    _jit_case(
        "`filter_jit`, 100 arrays and 100 strings",
        lambda tree: jax.tree.map(lambda v: v + 1 if eqx.is_array(v) else v, tree),
        (tree,),
    )


def donation():
    def step(model):
        return jax.tree.map(lambda w: 0.5 * w + 1 if eqx.is_array(w) else w, model)

    def stepping(library, **options):
        f = library.filter_jit(step, **options)
        model = eqx.nn.MLP(4, 4, 4, 19, key=jax.random.key(0))

        def run():
            nonlocal model
            model = f(model)
            return model.layers[0].weight

        return run

    compare(
        'a step on the MLP, `donate="all"`',
        {
            "ours": stepping(jarp, donate="all"),
            "no donation": stepping(jarp),
            "`eqx.filter_jit`, donating": stepping(eqx, donate="all"),
        },
    )


class Marked(jarp.Module):
    weight: Float[Array, "m n"] = jarp.array()
    bias: Float[Array, " m"] = jarp.array()
    name: str = jarp.static()
    rate: float = jarp.static()


class Plain(eqx.Module):
    weight: Float[Array, "m n"] = eqx.field(converter=jnp.asarray)
    bias: Float[Array, " m"] = eqx.field(converter=jnp.asarray)
    name: str = eqx.field(static=True)
    rate: float = eqx.field(static=True)


@jaxtyped(typechecker=beartype.beartype)
class Jaxtyped(eqx.Module):
    weight: Float[Array, "m n"] = eqx.field(converter=jnp.asarray)
    bias: Float[Array, " m"] = eqx.field(converter=jnp.asarray)
    name: str = eqx.field(static=True)
    rate: float = eqx.field(static=True)


def _flatten_and_back(module):
    leaves, treedef = jax.tree.flatten(module)
    return treedef.unflatten(leaves)


def classes():
    args = jnp.ones((2, 3)), jnp.ones(2), "name", 0.5
    marked, plain = Marked(*args), Plain(*args)
    compare(
        "flatten and unflatten",
        {
            "ours": lambda: _flatten_and_back(marked),
            "`eqx.Module`": lambda: _flatten_and_back(plain),
        },
    )
    compare(
        "checked construction",
        {"ours": lambda: Marked(*args), "`jaxtyped` module": lambda: Jaxtyped(*args)},
    )


def numpy_batch():
    """A loop that loads each batch with NumPy while the last step is still running."""
    weights = [jnp.eye(256)] * 4

    def step(weights, x):
        def loss(weights):
            y = x
            for w in weights:
                y = jnp.tanh(y @ w)
            return jnp.mean(y**2)

        return [w - g for w, g in zip(weights, jax.grad(loss)(weights), strict=True)]

    def loop(jit):
        jitted, rng = jit(step), np.random.default_rng(0)
        return lambda: jitted(weights, rng.random((512, 256), np.float32))

    contenders = {"ours": loop(jarp.filter_jit), "`jax.jit`": loop(jax.jit)}
    compare("a step with a NumPy batch", contenders, rounds=31, seconds_per_round=0.2)
