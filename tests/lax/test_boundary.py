import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from support import assert_same

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.arange(1.0, 5.0)


def keep(fn):
    return fn


class Trainer(eqx.Module):
    dropout: eqx.nn.Dropout
    steps: int = 0
    previous: int = 0
    rate: float = 0.5


def advance(trainer):
    trainer.dropout(X, key=jax.random.key(0))  # needs `inference` to be concrete
    return Trainer(trainer.dropout, trainer.steps + 1, trainer.steps, trainer.rate)


@pytest.mark.parametrize("outer", [keep, jarp.filter_jit])
@pytest.mark.parametrize(
    "loop",
    [
        lambda t: lax.fori_loop(0, 3, lambda i, t: advance(t), t),
        lambda t: lax.while_loop(lambda t: t.steps < 3, advance, t),
        lambda t: lax.scan(lambda t, _: (advance(t), None), t, length=3)[0],
        lambda t: lax.cond(True, lambda t: advance(advance(advance(t))), keep, t),
    ],
)
def test_numbers_in_a_module_are_traced_only_if_they_change(loop, outer):
    result = outer(loop)(Trainer(eqx.nn.Dropout(0.25)))
    expected = Trainer(eqx.nn.Dropout(0.25), jnp.int32(3), jnp.int32(2))
    assert_same(result, expected)


def test_marked_modules_keys_and_refs():
    carry = models.Plain(1.0, [1], jax.random.key(0))
    result = lax.fori_loop(0, 2, lambda i, m: jarp.replace(m, x=2 * m.x), carry)
    assert_same(result, jarp.replace(carry, x=4.0))
    ref = jax.new_ref(0.0)
    lax.cond(True, lambda r: r.__setitem__(..., 2.0), lambda r: None, ref)
    assert ref[...] == 2


def test_numbers_in_an_output_module_are_stacked_unless_they_come_back(wrap):
    def step(trainer, x):
        return advance(trainer), (trainer, Trainer(None, rate=2.0))

    _, (seen, fresh) = lax.scan(wrap(step), Trainer(eqx.nn.Dropout(0.25)), X)
    assert_same((seen.dropout, seen.rate), (eqx.nn.Dropout(0.25), 0.5))
    assert (seen.steps.tolist(), fresh.rate.tolist()) == ([0, 1, 2, 3], [2.0] * 4)


class Unmarked(eqx.Module):
    ref: object


class Marked(eqx.Module):
    ref: object = jarp.auto()


@pytest.mark.parametrize("holder", [Unmarked, Marked])
def test_a_ref_in_auto_acts_as_in_a_plain_field(holder, wrap):
    @wrap
    def double(module):
        module.ref[...] *= 2

    module = holder(jax.new_ref(X))
    lax.cond(True, double, double, module)
    lax.map(double, module)
    jarp.fallback_jit(double)(module)
    assert_same(module.ref[...], 8 * X)
    assert_same(jax.jit(lambda module: module.ref[...])(module), 8 * X)
