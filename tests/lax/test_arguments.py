import jax.numpy as jnp
import jaxtyping
import pytest
from jaxtyping import TypeCheckError

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.arange(1.0, 5.0)


def keep(fn):
    return fn


@pytest.mark.parametrize(
    ("call", "subject"),
    [
        (lambda f: lax.cond(X > 0, f, f, X), "pred"),
        (lambda f: lax.cond("yes", f, f, X), "pred"),
        (lambda f: lax.cond(None, f, f, X), "pred"),
        (lambda f: lax.cond(True, 1, f, X), "true_fun"),
        (lambda f: lax.cond(True, f, 1, X), "false_fun"),
        (lambda f: lax.switch(1.0, [f], X), "index"),
        (lambda f: lax.switch(True, [f], X), "index"),
        (lambda f: lax.switch(0, [], X), "branches"),
        (lambda f: lax.switch(0, f, X), "branches"),
        (lambda f: lax.switch(0, [f] * 99 + [1], X), r"branches\[99\]"),
        (lambda f: lax.while_loop(f, keep, X), "cond_fun"),
        (lambda f: lax.while_loop(f, None, X), "body_fun"),
        (lambda f: lax.fori_loop(0.0, 1, f, X), "lower"),
        (lambda f: lax.fori_loop(0.0, 2.0, f, X), "lower"),
        (lambda f: lax.fori_loop(0, jnp.ones(1, int), f, X), "upper"),
        (lambda f: lax.scan(f, X, length=[1]), "length"),
        (lambda f: lax.map(X, f), r"map\(\) f"),
    ],
)
def test_checked_arguments(call, subject, wrap):
    with pytest.raises(TypeCheckError, match=subject):
        call(wrap(keep))


def test_other_bad_arguments(wrap):
    with pytest.raises(ValueError, match="length"):
        lax.scan(wrap(lambda c, x: (c, x)), 0, X, length=2)
    with pytest.raises(TypeError, match="must return a pair"):
        lax.scan(wrap(lambda c, x: c), 0, X)
    with pytest.raises(TypeError, match="not both"):
        lax.cond(True, wrap(keep), keep, 1, operand=1)


def test_the_checks_follow_both_switches(monkeypatch):
    def call():
        return lax.cond(X > 0, keep, keep, X)

    with jarp.options(typecheck=False), pytest.raises(TypeError, match="Pred must"):
        call()
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)
    with pytest.raises(TypeError, match="Pred must"):
        call()
