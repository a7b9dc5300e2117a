"""`optimizer` and `parameters`: the cost of a training step, and how it grows."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import paramax
from jaxtyping import Array
from timing import compare, growth

import jarp_eqx as jarp

OPTIMISER = optax.adam(1e-3)


class Layer(eqx.Module):
    weight: Array
    gain: Array
    table: Array

    def __call__(self, x):
        return jnp.tanh(x @ self.weight + self.table) * self.gain


class Marked(jarp.Module):
    weight: Array = jarp.array()
    gain: Array = jarp.array(bounds=(0, None))
    table: Array = jarp.array(trainable=False)
    __call__ = Layer.__call__


def _layers(cls, count, width):
    weights = jax.random.normal(jax.random.key(0), (count, width, width)) / width**0.5
    return [cls(w, jnp.ones(width), jnp.zeros(width)) for w in weights]


def _loss(layers, x):
    for layer in layers:
        x = layer(x)
    return jnp.mean(x**2)


def _stepping(params, rest, make_model, x):
    """A training loop's call. What is not trained is an argument, as it should be."""

    def loss(params, rest, x):
        return _loss(make_model(params, rest), x)

    @jax.jit
    def step(params, state, rest, x):
        grads = jax.grad(loss)(params, rest, x)
        updates, state = OPTIMISER.update(grads, state)
        return optax.apply_updates(params, updates), state

    state = OPTIMISER.init(params)
    return lambda: step(params, state, rest, x)


def _ours(layers, x):
    return _stepping(*jarp.parameters(layers), lambda p, build: build(p), x)


def training_step():
    for width, batch in ((4, 1), (128, 64)):
        x, case = jnp.ones((batch, width)), f"20 layers of width {width}"
        plain, marked = _layers(Layer, 20, width), _layers(Marked, 20, width)
        halves = eqx.partition(plain, [Layer(True, True, False)] * 20)
        unbounded = jarp.parameters(plain, exclude="*.table")
        contenders = {
            "ours": _stepping(*unbounded, lambda p, build: build(p), x),
            "`eqx.partition` and `combine`": _stepping(*halves, eqx.combine, x),
        }
        compare(f"a step through `build`, {case}", contenders)
        wrapped = [
            Layer(
                layer.weight,
                paramax.Parameterize(jnp.exp, jnp.log(layer.gain)),
                paramax.non_trainable(layer.table),
            )
            for layer in plain
        ]
        is_fixed = lambda node: isinstance(node, paramax.NonTrainable)  # noqa: E731
        params, rest = eqx.partition(wrapped, eqx.is_array, is_leaf=is_fixed)
        arrays, static = eqx.partition(rest, eqx.is_array)
        unwrapped = lambda p, a, s=static: paramax.unwrap(eqx.combine(p, a, s))  # noqa: E731
        contenders = {
            "ours": _ours(marked, x),
            "paramax": _stepping(params, arrays, unwrapped, x),
        }
        compare("the same, with bounds", contenders)


def _usual_loop(model, optim, loss):
    """The step of Equinox's own tutorials."""

    @eqx.filter_jit
    def step(model, state):
        grads = eqx.filter_grad(loss)(model)
        updates, state = optim.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    state = optim.init(eqx.filter(model, eqx.is_array))
    return lambda: step(model, state)


def optimizer_step():
    x, wrapped = jnp.ones((64, 128)), jarp.optimizer(OPTIMISER)
    mlp = eqx.nn.MLP(128, 128, 128, 3, key=jax.random.key(0))

    def mlp_loss(mlp):
        return jnp.mean(jax.vmap(mlp)(x) ** 2)

    contenders = {
        "ours": _usual_loop(mlp, wrapped, mlp_loss),
        "plain optax": _usual_loop(mlp, OPTIMISER, mlp_loss),
    }
    compare("a step with `optimizer`, an unmarked MLP of width 128", contenders)

    @jax.jit
    def step(layers, state, x):
        grads = jax.grad(_loss)(layers, x)
        updates, state = wrapped.update(grads, state, layers)
        return eqx.apply_updates(layers, updates), state

    layers = _layers(Marked, 20, 128)
    state = wrapped.init(layers)
    contenders = {
        "ours": lambda: step(layers, state, x),
        "through `parameters`": _ours(layers, x),
    }
    compare("a step with `optimizer`, 20 layers with bounds", contenders)


def frozen_rows():
    x, stack = jnp.ones((64, 128)), jarp.tree.stack(_layers(Layer, 20, 128))

    def loss(stack):
        return jnp.mean(
            jax.lax.scan(lambda x, layer: (layer(x), None), x, stack)[0] ** 2
        )

    contenders = {
        "ours": _usual_loop(stack, jarp.optimizer(OPTIMISER, exclude="**[:2]"), loss),
        "plain optax": _usual_loop(stack, OPTIMISER, loss),
    }
    compare("a step with `optimizer`, 2 of 20 stacked layers frozen", contenders)


def optimizer_trace():
    def tracing(model, optim):
        def step(model, state):
            updates, state = optim.update(model, state, model)
            return eqx.apply_updates(model, updates), state

        state = optim.init(model)
        # A new function each time, or JAX would find the trace in its cache.
        return lambda: jax.make_jaxpr(lambda *args: step(*args))(model, state)

    for case, cls in {
        "unmarked": Layer,
        "a third bounded, a third fixed": Marked,
    }.items():
        model = [*_layers(cls, 333, 2), jnp.ones(2)]
        contenders = {
            "ours": tracing(model, jarp.optimizer(OPTIMISER)),
            "plain optax": tracing(model, OPTIMISER),
        }
        compare(f"tracing a step for 1,000 arrays, {case}", contenders, rounds=5)


def many_leaves():
    def taking_apart(leaves):
        layers = _layers(Marked, leaves // 3, 2)
        return lambda: jarp.parameters(layers)[0]

    def building(leaves):
        params, build = jarp.parameters(_layers(Marked, leaves // 3, 2))
        return lambda: build(params)[-1].gain

    def stepping(leaves):
        return _ours(_layers(Marked, leaves // 3, 2), jnp.ones((1, 2)))

    growth("`parameters`", taking_apart, 300, 3000, "leaves")
    growth("`build`", building, 300, 3000, "leaves")
    growth("a step through `build`", stepping, 30, 300, "leaves")
