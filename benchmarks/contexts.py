"""The cost of checkpoints, with no block active and with one."""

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
    compare("10 checkpoints, no block", contenders, {"no checkpoints": 1.05})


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
    report("`collect`, 10,000 steps", times[10_000], "1,000 steps", times[1000], 12)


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
        report(f"{name} after 1,000 blocks", a, "before them", b, 1.01, "{:,}".format)
