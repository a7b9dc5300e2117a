"""The cost of checkpoints, with nothing active, in a block, and captured."""

import gc
import sys

import jax
import jax.extend
import jax.numpy as jnp
from timing import compare, report, warm

from jarp_eqx import trace


def _layers(mark):
    def f(x):
        for i in range(10):
            x = mark(jnp.tanh(x), key=i)
        return x

    return jax.jit(f)


def inactive():
    x, marked, plain = jnp.ones(4), _layers(trace.checkpoint), _layers(lambda x, key: x)
    contenders = {"ours": lambda: marked(x), "no checkpoints": lambda: plain(x)}
    compare("10 checkpoints, no block", contenders)


def collecting():
    def collect(length):
        def step(x, _):
            return trace.checkpoint(x + 1, key="x"), None

        loop = jax.jit(lambda: jax.lax.scan(step, 0.0, length=length))

        def run():
            with trace.collect():
                return loop()

        return run

    times = warm({length: collect(length) for length in (1000, 10_000)}, rounds=21)
    report("`collect`, 10,000 steps", times[10_000], {"1,000 steps": times[1000]})


def many_blocks():
    x, f = jnp.ones(4), _layers(trace.checkpoint)

    def after(blocks):
        for i in range(blocks // 2):
            with trace.collect():
                f(x)
            with trace.inject(values={0: [[x, -x][i % 2]]}):
                f(x)
        gc.collect()
        programs = jax.extend.backend.get_backend().live_executables()
        return sys.getallocatedblocks(), len(programs)

    before, later = after(100), after(1000)
    for name, a, b in zip(
        ("Python allocations", "programs"), later, before, strict=True
    ):
        report(f"{name} after 1,000 blocks", a, {"before them": b}, "{:,}".format)


def capturing():
    def model(weights, x, mark):
        def layer(x, weight):
            hidden = mark(jnp.tanh(weight @ x))
            return x + hidden, hidden

        return jax.vmap(lambda x: jax.lax.scan(layer, x, weights), out_axes=(0, 1))(x)

    def marked(weights, x):
        return model(weights, x, lambda h: trace.checkpoint(h, key="h"))[0]

    ours = jax.jit(trace.capture(marked, "h"))
    by_hand = jax.jit(lambda weights, x: model(weights, x, lambda h: h))
    keys = jax.random.split(jax.random.key(0))
    weights = jax.random.normal(keys[0], (3, 128, 128)) / 12
    x = jax.random.normal(keys[1], (256, 128))
    assert jnp.allclose(ours(weights, x)[1]["h"], by_hand(weights, x)[1], atol=1e-5)
    contenders = {
        "ours": lambda: ours(weights, x),
        "a model that returns them": lambda: by_hand(weights, x),
    }
    case = "`capture`, 3 scanned layers, batch 256"
    compare(case, contenders)
