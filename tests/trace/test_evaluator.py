"""Any nesting of constructs means what plain Python loops mean."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jarp_eqx import trace

KEYS = "a", ("b", 1)

# A program is a key, a list of programs, or a construct around a program.
programs = st.recursive(
    st.sampled_from(KEYS),
    lambda inner: (
        st.lists(inner, min_size=2, max_size=3)
        | st.builds(
            lambda kind, body: {"kind": kind, "body": body},
            st.sampled_from(["scan", "reversed", "jit", "remat"]),
            inner,
        )
    ),
    max_leaves=4,
).map(lambda body: ["a", {"kind": "reversed", "body": body}])


def staged(program, x):
    if isinstance(program, list):
        for part in program:
            x = staged(part, x)
        return x
    if not isinstance(program, dict):
        return x + jnp.sin(trace.checkpoint(x / 2, key=program))
    kind, body = program["kind"], lambda x: staged(program["body"], x)
    if kind in ("jit", "remat"):
        return (jax.jit if kind == "jit" else jax.checkpoint)(body)(x)
    steps, reverse = jnp.arange(2.0), kind == "reversed"
    return jax.lax.scan(lambda x, i: (body(x + i), None), x, steps, reverse=reverse)[0]


def plain(program, x, at_checkpoint):
    """The oracle, in NumPy."""
    if isinstance(program, list):
        for part in program:
            x = plain(part, x, at_checkpoint)
        return x
    if not isinstance(program, dict):
        return x + np.sin(at_checkpoint(program, x / 2))
    for i in {"scan": [0, 1], "reversed": [1, 0]}.get(program["kind"], [0]):
        x = plain(program["body"], x + i, at_checkpoint)
    return x


def run_plain(program, edit):
    values = {}

    def at_checkpoint(key, value):
        seen = values.setdefault(key, [])
        seen.append(edit(value, len(seen)) if key == "a" else value)
        return seen[-1]

    return plain(program, 0.5, at_checkpoint), values


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)


@settings(max_examples=12)
@given(programs)
def test_capture_patch_and_grad(program):
    def edit(value, n):
        return value + 1 / (1 + jnp.float32(n))

    f = trace.patch(lambda x: staged(program, x), {"a": edit})
    both = jax.jit(lambda x: (trace.capture(f)(x)[1]["a"], trace.grad(f, "a")(x)["a"]))
    values, gradients = both(jnp.float32(0.5))
    close(values, run_plain(program, lambda v, n: v + 1 / (1 + n))[1]["a"])
    for i, gradient in enumerate(gradients):  # the complex step gives a derivative
        moved, _ = run_plain(
            program, lambda v, n, i=i: v + 1 / (1 + n) + 1e-9j * (n == i)
        )
        close(gradient, moved.imag / 1e-9)


@settings(max_examples=12)
@given(programs, st.integers(1, 5))
def test_inject_inside_a_trace(program, count):
    expected, values = run_plain(program, lambda v, n: n if n < count else v)
    given = list(map(float, itertools.islice(range(len(values["a"])), count)))

    def f(x):
        with trace.inject(values={"a": given}):
            return staged(program, x)

    close(jax.jit(f)(jnp.float32(0.5)), expected)
