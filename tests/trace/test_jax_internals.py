"""Each detail of JAX that only the tools rely on still holds.

What the checkpoint primitive relies on is tested through the tools.
"""

import jax
import jax.numpy as jnp
import pytest
from marked import mark
from support import answers

from jarp_eqx import _internals
from jarp_eqx.trace import _jax_internals, collect, inject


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


@pytest.mark.parametrize(
    "name",
    [
        "backward_pass",
        "_while_partial_eval",
        "_scan_known_hoisting",
        "custom_jvp.__call__",
    ],
)
def test_a_users_function_is_not_taken_for_one_of_jax(name):
    def f(x):
        assert not _jax_internals.is_hoisting()
        assert _jax_internals.custom_rule_depth() == 0
        return mark(x)

    f.__code__ = f.__code__.replace(co_name=name, co_qualname=name)
    with collect() as got, inject(values={"h": [2.0]}):
        assert f(jnp.ones(())) == 2
    assert got == {"h": [2]}
