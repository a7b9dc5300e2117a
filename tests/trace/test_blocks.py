import asyncio

import jax
import jax.numpy as jnp
import pytest
from support import primitives

import jarp_eqx as jarp
from jarp_eqx import trace
from jarp_eqx._internals import is_tracing

X = jnp.arange(3.0)


def tags_of(f, *args):
    return {
        str(e.primitive): set(tags)
        for e, tags in trace.tagged(jax.make_jaxpr(f)(*args))
    }


square = jarp.composite(lambda x: x * x, name="test.square")


def negated(x):
    return -square(x)


BLOCKS = {
    "collect": trace.collect,
    "inject": lambda: trace.inject(values={}),
    "fold": trace.fold,
    "tag": lambda: trace.tag("t"),
    "memoize": trace.memoize,
    "override": lambda: trace.override("test.square", negated),
}


def assert_nothing_is_active():
    assert primitives(lambda x: trace.checkpoint(x, key="h"), X) == []
    assert square(X[2]) == 4
    assert jnp.sin(X) is not jnp.sin(X)
    assert not is_tracing()
    assert tags_of(jnp.sin, X) == {"sin": set()}


@pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)
class TestEveryBlock:
    def test_an_exception_leaves_nothing_behind(self, make):
        with pytest.raises(KeyError), make():
            raise KeyError
        assert_nothing_is_active()

    def test_closing_out_of_order_raises_and_leaves_nothing_active(self, make):
        async def task(block):
            with block:
                await asyncio.sleep(0)

        async def both():
            tasks = task(make()), task(trace.collect())
            return await asyncio.gather(*tasks, return_exceptions=True)

        assert ["out of order" in str(error) for error in asyncio.run(both())] == [
            True
        ] * 2
        assert_nothing_is_active()

    def test_a_block_is_used_once(self, make):
        block = make()
        with block, pytest.raises(RuntimeError, match="used once"), block:
            pass
