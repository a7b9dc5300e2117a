"""Each detail of Python, JAX and Equinox that `_internals.py` relies on still holds.

What the checkpoint primitive relies on is tested through the tools, in `trace/`.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest

from jarp_eqx import _internals
from jarp_eqx.trace import _jax_internals

X = jnp.ones(1)


def answers(question, transform):
    """What `question()` gives inside a function, each time `transform` runs it."""
    seen = []

    def f(x):
        seen.append(question())
        return x

    transform(f)(X)
    return seen


def test_methods_that_dataclasses_wrote_are_told_from_written_ones():
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: int

        def __repr__(self):
            return "a point"

    generated = Point.__init__, Point.__eq__, Point.__hash__
    others = Point.__repr__, object.__eq__, None
    assert all(map(_internals.is_generated, generated))
    assert not any(map(_internals.is_generated, others))


@pytest.mark.parametrize(
    ("transform", "is_tracing", "is_staging"),
    [
        (lambda f: f, False, False),
        (jax.vmap, True, False),
        (jax.jacrev, True, False),
        (jax.jacfwd, True, False),
        (jax.jit, True, True),
        (lambda f: jax.jit(jax.vmap(f)), True, True),
        (lambda f: jax.jit(jax.jacrev(f)), True, True),
    ],
)
def test_the_kinds_of_trace(transform, is_tracing, is_staging):
    assert answers(_internals.is_tracing, transform) == [is_tracing]
    assert answers(_internals.is_staging, transform) == [is_staging]


@pytest.mark.parametrize(
    ("transform", "expected"),
    [(lambda f: f, False), (jax.jit, False), (jax.vmap, True), (jax.jacrev, True)],
)
def test_which_traces_transform_values(transform, expected):
    def question():
        return _jax_internals.transforms_values(_internals.current_trace())

    assert answers(question, transform) == [expected]


def test_the_backward_pass_is_told_from_the_forward_one():
    def as_both_rules(f):
        custom = jax.custom_vjp(lambda x: x)
        custom.defvjp(lambda x: (f(x), None), lambda _, cotangent: (f(cotangent),))
        return jax.jacrev(custom)

    assert answers(_jax_internals.is_in_backward_pass, as_both_rules) == [False, True]


def test_an_equation_keeps_the_very_name_of_its_scope():
    name = type("Name", (str,), {})("scope")
    traced = jax.make_jaxpr(jax.named_scope(name)(lambda x: jax.lax.neg(x)))(0.0)
    (kept,) = _jax_internals.scope_names(traced.eqns[0])
    assert kept is name


@pytest.mark.parametrize("value", [False, True])
def test_inference_mode_shows_its_value_to_the_object_that_it_reads(value):
    seen = []

    class Probe:
        def __getattribute__(self, name):
            if name == "inference":
                seen.append(_internals.inference_mode_wants())
            return object.__getattribute__(self, name)

    assert not hasattr(Probe(), "inference")
    eqx.nn.inference_mode([Probe()], value)
    assert seen[:2] == [None, value]
