"""What the tests share: comparing trees, and counting traces and compilations."""

import contextlib
import functools
import gc
import os
import re
import subprocess
import sys
import textwrap
import weakref
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

import jarp_eqx as jarp

ROOT = Path(__file__).parent.parent


def assert_same(actual, expected, rtol=0.0):
    """Same structure, metadata, shapes, dtypes and values."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if not eqx.is_array(b):
            assert type(a) is type(b)
            assert a == b
            continue
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        if rtol:
            np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)
        else:
            np.testing.assert_array_equal(a, b)


def counted(fn):
    """`fn`, with a count of its runs in `.calls`: under jit, those are traces."""
    calls = []

    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        calls.append(None)
        return fn(*args, **kwargs)

    wrapper.calls = calls
    return wrapper


@contextlib.contextmanager
def compilations():
    """A list with an item for each program that XLA compiles in the block."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def python_calls(fn):
    """How many Python functions a warm call of `fn` runs: its work, but not timed."""
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event == "call"

    fn()
    sys.setprofile(profile)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return count


def frees(call):
    """Whether an array that `call` was given is gone afterwards."""
    data = jnp.arange(3.0)
    alive = weakref.ref(data)
    call(data)
    del data
    gc.collect()
    return alive() is None


def primitives(fn, *args):
    """The names of the equations of `fn`, those of nested programs included."""

    def names(jaxpr):
        for equation in jaxpr.eqns:
            yield equation.primitive.name
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from names(inner)

    return list(names(jax.make_jaxpr(fn)(*args).jaxpr))


def answers(question, transform):
    """What `question()` gives inside a function, each time `transform` runs it."""
    seen = []

    def f(x):
        seen.append(question())
        return x

    transform(f)(jnp.ones(1))
    return seen


def run_python(code, check=True, **environment):
    """Run code in a new process that can import the tests' helper modules."""
    paths = os.pathsep.join(str(ROOT / folder) for folder in ("src", "tests"))
    result = subprocess.run(
        [sys.executable, "-W", "error", "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": paths, **environment},
        capture_output=True,
        text=True,
        check=False,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def restore_with_orbax(checkpointer, path, like):
    """The manual's own function."""
    text = (ROOT / "docs" / "saving.md").read_text()
    names = {"jax": jax, "jarp": jarp, "np": np}
    exec(re.search(r"def restore\(.*?(?=```)", text, re.DOTALL)[0], names)
    return names["restore"](checkpointer, path, like)
