"""Eager calls of `jarp.lax`, argument checks included."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from timing import cold, compare, report, warm

import jarp_eqx as jarp


def _small(x):
    return x[0] < 10


def _grow(x):
    return 2 * x


def _grow_at(i, x):
    return 2 * x


def _add(total, x):
    return total + x, total


def eager_calls():
    x, yes, one, zero = jnp.ones(4), jnp.array(True), jnp.array(1), jnp.zeros(())
    cases = {
        "cond": (yes, jnp.sin, jnp.cos, x),
        "switch": (one, [jnp.sin, jnp.cos, _grow], x),
        "while_loop": (_small, _grow, x),
        "fori_loop": (0, 4, _grow_at, x),
        "scan": (_add, zero, x),
        "map": (_grow, x),
    }
    for name, args in cases.items():
        ours, theirs = getattr(jarp.lax, name), getattr(jax.lax, name)
        contenders = {
            "ours": lambda f=ours, args=args: f(*args),
            "`jax.lax`": lambda f=theirs, args=args: f(*args),
        }
        compare(f"`{name}`, outside jit", contenders)


def carried_module():
    class Clock(eqx.Module):
        t: float
        dt: float

    def tick(i, clock):
        return Clock(clock.t + clock.dt, clock.dt)

    for kind, clock in [
        ("Python floats", Clock(0.0, 0.1)),
        ("an array and a Python float", Clock(jnp.zeros(()), 0.1)),
    ]:
        contenders = {
            "ours": lambda clock=clock: jarp.fori_loop(0, 4, tick, clock),
            "`jax.lax`": lambda clock=clock: jax.lax.fori_loop(0, 4, tick, clock),
        }
        compare(f"`fori_loop` outside jit, a module of {kind}", contenders)


def large_carries():
    def body(i, carry):
        return [x + 1 for x in carry]

    def looping(module, count):
        carry = jax.device_put([np.ones(2, "f4")] * count)
        return lambda: module.fori_loop(0, 2, body, carry)

    loops = {(m, n): looping(m, n) for m in (jarp.lax, jax.lax) for n in (300, 3000)}
    times = warm(loops, rounds=21, seconds_per_round=0.1)
    ours = times[jarp.lax, 3000]
    case = "`fori_loop` outside jit, 3,000 leaves"
    report(case, ours, {"300 leaves": times[jarp.lax, 300]})
    report(case, ours, {"`jax.lax`": times[jax.lax, 3000]})


def first_true_index():
    (ours,), (peer,) = (
        cold(
            f"""
            import jax, numpy as np, {module} as library
            conditions = jax.device_put([np.arange(16) * 50 < i for i in range(800)])
            """,
            "library.first_true_index(conditions).block_until_ready()",
        )
        for module in ("jarp_eqx", "liblaf.jarp")
    )
    report("first `first_true_index`, 800 conditions", ours, {"liblaf-jarp": peer})
