"""Run each cell of the README's table, and print what happens.

Flax 0.12.12 does not import beside a later JAX, so it is in no dependency group:

    uv run --group bench --with flax --with "jax<0.12.2" benchmarks/comparison.py
"""

import functools
import inspect
import io
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import liblaf.jarp
import lmfit
import numpy as np
import optax
import paramax
from flax import nnx
from jaxtyping import Array, Float
from numpyro.distributions import biject_to, constraints
from timing import warm

import jarp_eqx as jarp

Vector = Float[Array, " n"]
ONES, TWOS, LONG = jnp.ones(1), jnp.full(1, 2.0), jnp.ones(2)
SHARES = jnp.array([0.2, 0.3, 0.5])


class Plain(eqx.Module):
    a: Vector
    b: Vector


class PlainReordered(eqx.Module):
    b: Vector
    a: Vector


@liblaf.jarp.frozen
class Peer:
    a: Vector = liblaf.jarp.array()
    b: Vector = liblaf.jarp.array()


class Ours(jarp.Module):
    a: Vector = jarp.array(bounds=(0, None))
    b: Vector = jarp.array(trainable=False)


class OursReordered(jarp.Module):
    b: Vector = jarp.array()
    a: Vector = jarp.array()


class Flax(nnx.Module):
    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)


def flax(a, b):
    return Flax(a=nnx.Param(a), b=nnx.Variable(b))


def wrapped(cls, a, b):
    return cls(a=paramax.Parameterize(jnp.exp, jnp.log(a)), b=paramax.non_trainable(b))


def trained(params, make_model, loss=lambda model: (model.a * model.b).sum()):
    """The model after one long step of AdamW."""
    optimiser = optax.adamw(3.0, weight_decay=0.1)
    grads = eqx.filter_grad(lambda p: loss(make_model(p)))(params)
    arrays = eqx.filter(params, eqx.is_array)
    updates, _ = optimiser.update(grads, optimiser.init(arrays), arrays)
    return make_model(eqx.apply_updates(params, updates))


def trained_by_mask(model, mask):
    params, rest = eqx.partition(model, mask)
    return trained(params, lambda p: eqx.combine(p, rest))


def trained_in_the_usual_loop(model):
    """The same step on the whole model, with `jarp.optimizer` as the only change."""
    optimiser = jarp.optimizer(optax.adamw(3.0, weight_decay=0.1))
    grads = eqx.filter_grad(lambda model: (model.a * model.b).sum())(model)
    arrays = eqx.filter(model, eqx.is_array)
    updates, _ = optimiser.update(grads, optimiser.init(arrays), arrays)
    return eqx.apply_updates(model, updates)


def trained_by_flax(model):
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    return trained(params, lambda p: nnx.merge(graph, p, rest))


def fitted(residuals, **params):
    return lmfit.minimize(residuals, lmfit.create_params(**params)).params


def pulled_down(**params):
    return fitted(lambda p: [p["a"] * p["b"] + 1, p["a"] * p["b"] + 2], **params)


def options(words, *places):
    """The public names, and the arguments of functions, with one of these words."""
    names = [
        name
        for x in places
        for name in (inspect.signature(x).parameters if callable(x) else dir(x))
    ]
    return [name for name in names if re.search(words, name, re.I)] or "no such option"


PLACES = {
    "Equinox": (eqx, eqx.nn, eqx.field),
    "paramax": (paramax,),
    "Flax NNX": (nnx, nnx.Param),
    "liblaf-jarp": (liblaf.jarp, liblaf.jarp.tree, liblaf.jarp.field),
}


def lacking(words, *libraries):
    return {x: lambda x=x: options(words, *PLACES[x]) for x in libraries}


def reloaded(saved, like):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, saved)
    file.seek(0)
    return paramax.unwrap(eqx.tree_deserialise_leaves(file, like)).a


def reloaded_by_flax():
    like = Flax(b=nnx.Variable(TWOS), a=nnx.Param(TWOS))
    nnx.update(like, nnx.state(flax(ONES, TWOS)))
    return like.a[...]


def carried(fori_loop):
    seen = []

    def body(i, carry):
        seen.append(isinstance(i, jax.core.Tracer))
        return carry

    fori_loop(0, 2, body, (ONES, "m"))
    return "compiled" if all(seen) else "ran in Python"


def traces(jit, wrap=lambda k: k):
    seen = []
    f = jit(lambda k: seen.append(None))
    f(wrap(1)), f(wrap(1.0))
    return len(seen)


def shared(model):
    return eqx.nn.Shared(model, lambda m: m.b, lambda m: m.a)


def count(tree):
    return len(jax.tree.leaves(eqx.filter(tree, eqx.is_array)))


def first_share_down(params, make_model):
    return trained(params, make_model, lambda shares: shares[0])


def our_shares():
    transform = {"**": biject_to(constraints.simplex)}
    params, build = jarp.parameters(SHARES, transform=transform)
    return first_share_down(params, build), build.log_det(params)


def lmfit_shares():
    share = {"value": 0.3, "min": 0, "max": 1}
    residuals = lambda p: [p["a"] - 0.8, p["b"] - 0.8]  # noqa: E731
    return fitted(residuals, a=share, b=share, c={"expr": "1 - a - b"}).valuesdict()


TIMES = np.linspace(0, 6, 50)
DECAYS = np.outer([3, 2], np.exp(-TIMES / 2)) + np.random.default_rng(0).normal(
    0, 0.05, (2, 50)
)


def lmfit_tied_fit(t=TIMES, y=DECAYS):
    def residuals(p):
        return [p[f"a{i}"] * np.exp(-t / p[f"tau{i}"]) - y[i] for i in (0, 1)]

    params = lmfit.Parameters()
    for name in ("a0", "a1", "tau0"):
        params.add(name, value=1, min=0)
    params.add("tau1", expr="tau0")
    return lmfit.minimize(residuals, params).params["tau1"].stderr


def our_tied_fit(t=TIMES, y=DECAYS):
    def residuals(m):
        return [m[i]["a"] * jnp.exp(-t / m[i]["tau"]) - y[i] for i in (0, 1)]

    options = {"bounds": {"**": (0, None)}, "tie": {"1.tau": "0.tau"}}
    fit = jarp.fit([{"a": 1, "tau": 1}] * 2, residuals=residuals, **options)
    return fit.stderr["1.tau"]


def warm_calls():
    """The time of a warm call on a 20-layer MLP, as a multiple of ours."""
    x, rngs = jnp.ones(4), nnx.Rngs(0)
    mlp = eqx.nn.MLP(4, 4, 4, 19, key=jax.random.key(0))
    layers = (f for _ in range(20) for f in (nnx.Linear(4, 4, rngs=rngs), nnx.relu))
    contenders = {
        "Equinox": (eqx.filter_jit, mlp),
        "Flax NNX": (nnx.jit, nnx.Sequential(*layers)),
        "liblaf-jarp": (liblaf.jarp.filter_jit, mlp),
        "ours": (jarp.filter_jit, mlp),
    }
    times = warm(
        {
            name: functools.partial(jit(lambda model, x: model(x)), model, x)
            for name, (jit, model) in contenders.items()
        }
    )
    return {name: round(time / times["ours"], 1) for name, time in times.items()}


def with_length(fit):
    body = inspect.getsource(fit).splitlines()[1:]
    return f"{fit():.4f}, in {len(list(filter(None, body)))} lines"


CASES = {
    "b = 2 is fixed; after a step of AdamW it is": {
        "Equinox": lambda: trained_by_mask(Plain(ONES, TWOS), Plain(True, False)).b,
        "paramax": lambda: trained(wrapped(Plain, ONES, TWOS), paramax.unwrap).b,
        "lmfit": lambda: pulled_down(a=1, b={"value": 2, "vary": False})["b"].value,
        "Flax NNX": lambda: trained_by_flax(flax(ONES, TWOS)).b[...],
        **lacking("train|fix", "liblaf-jarp"),
        "ours": lambda: trained_in_the_usual_loop(Ours(ONES, TWOS)).b,
    },
    "a is positive; pulled far down it is": {
        **lacking("bound|positive", "Equinox", "Flax NNX", "liblaf-jarp"),
        "paramax": lambda: trained(wrapped(Plain, ONES, TWOS), paramax.unwrap).a,
        "lmfit": lambda: (
            pulled_down(a={"value": 1, "min": 0}, b={"expr": "2"})["a"].value
        ),
        "ours": lambda: trained_in_the_usual_loop(Ours(ONES, TWOS)).a,
    },
    "b is tied to a; the parameters number": {
        "Equinox and paramax": lambda: count(shared(Plain(ONES, ONES))),
        "lmfit": lambda: sum(
            p.vary for p in pulled_down(a=1, b={"expr": "a"}).values()
        ),
        "Flax NNX": lambda: count(nnx.state(Flax(a=(a := nnx.Param(ONES)), b=a))),
        "liblaf-jarp": lambda: liblaf.jarp.ravel(Peer(ONES, ONES))[0].size,
        "ours": lambda: count(jarp.parameters(Plain(ONES, ONES), tie={"b": "a"})[0]),
    },
    "shares on a simplex after a fit, and the log of the Jacobian": {
        **lacking("simplex|constrain[^t]", "Equinox", "Flax NNX", "liblaf-jarp"),
        "paramax": lambda: (
            first_share_down(
                paramax.Parameterize(jax.nn.softmax, jnp.log(SHARES)), paramax.unwrap
            ),
            options("det|jac", paramax, paramax.Parameterize),
        ),
        "lmfit": lmfit_shares,
        "ours": our_shares,
    },
    "the standard error of a tied lifetime": {
        **lacking(
            "stderr|covar|uncert", "Equinox", "paramax", "Flax NNX", "liblaf-jarp"
        ),
        "lmfit": lambda: with_length(lmfit_tied_fit),
        "ours": lambda: with_length(our_tied_fit),
    },
    "a field of the wrong shape": {
        "Equinox": lambda: Plain(ONES, LONG),
        "paramax": lambda: paramax.unwrap(wrapped(Plain, ONES, LONG)),
        "lmfit": lambda: lmfit.create_params(a=np.ones(2))["a"].value,
        "Flax NNX": lambda: flax(ONES, LONG).b.shape,
        "liblaf-jarp": lambda: Peer(ONES, LONG),
        "ours": lambda: Ours(ONES, LONG),
    },
    "a = 1 and b = 2, loaded after the fields were reordered; a is": {
        "Equinox": lambda: reloaded(Plain(ONES, TWOS), PlainReordered(ONES, ONES)),
        "paramax": lambda: reloaded(
            wrapped(Plain, ONES, TWOS), wrapped(PlainReordered, ONES, ONES)
        ),
        "lmfit": lambda: (
            lmfit.create_params(b=0, a=0)
            .loads(lmfit.create_params(a=1, b=2).dumps())["a"]
            .value
        ),
        "Flax NNX": reloaded_by_flax,
        **lacking("state|load", "liblaf-jarp"),
        "ours": lambda: (
            jarp.load_state_dict(
                OursReordered(TWOS, TWOS), jarp.state_dict(Ours(ONES, TWOS))
            ).a
        ),
    },
    "a string in a loop's carry": {
        "Equinox and paramax": lambda: carried(jax.lax.fori_loop),
        "Flax NNX": lambda: carried(nnx.fori_loop),
        "liblaf-jarp": lambda: carried(liblaf.jarp.fori_loop),
        "ours": lambda: carried(jarp.fori_loop),
    },
    "the traces for 1 and then 1.0": {
        "Equinox and paramax": lambda: traces(eqx.filter_jit),
        "Flax NNX": lambda: traces(nnx.jit, lambda k: Flax(k=k)),
        "liblaf-jarp": lambda: traces(liblaf.jarp.filter_jit),
        "ours": lambda: traces(jarp.filter_jit),
    },
}

if __name__ == "__main__":
    for case, attempts in CASES.items():
        print(case)
        for library, attempt in attempts.items():
            try:
                outcome = repr(attempt())
            except Exception as error:
                outcome = f"{type(error).__name__}: {error}"
            print(f"  {library}: {' '.join(outcome.split())[:110]}")
    print(f"a warm call on an MLP, relative time\n  {warm_calls()}")
