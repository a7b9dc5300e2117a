import jax
import jax.numpy as jnp
import models
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same

import jarp_eqx as jarp

LAYER = models.Layer(jnp.arange(48.0).reshape(16, 3) / 48, jnp.arange(16.0))
X = jnp.ones(3)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
def mesh(request):
    return jax.make_mesh((8,), ("i",), (request.param,), devices=jax.devices("cpu"))


@pytest.fixture
def sharded(mesh):
    return jax.device_put(LAYER, NamedSharding(mesh, P("i")))


def assert_same_shardings(result, given):
    for a, b in zip(jax.tree.leaves(result), jax.tree.leaves(given), strict=True):
        assert a.sharding.is_equivalent_to(b.sharding, b.ndim)


def update(layer):
    return jarp.replace(layer, weight=2 * layer.weight, bias=layer(X))


def test_filter_jit(sharded):
    result = jarp.filter_jit(update)(sharded)
    assert_same(result, update(LAYER), rtol=1e-6)
    assert_same_shardings(result, sharded)


@pytest.mark.parametrize("wrap", [lambda f: f, jarp.filter_jit])
def test_scan(sharded, wrap):
    def run(layer):
        return jarp.lax.scan(lambda layer, _: (update(layer), None), layer, length=2)[0]

    result = wrap(run)(sharded)
    assert_same(result, update(update(LAYER)), rtol=1e-6)
    assert_same_shardings(result, sharded)


@pytest.mark.parametrize("copies", [1, 65])
@pytest.mark.parametrize("wrap", [lambda f: f, jarp.filter_jit])
def test_ravel(sharded, wrap, copies):
    flat, structure = wrap(jarp.ravel)([sharded] * copies + [X])
    assert_same(flat, jarp.ravel([LAYER] * copies + [X])[0])
    result = structure.unravel(flat)
    assert_same(result[0], LAYER)
    assert len(flat.devices()) == len(result[0].weight.devices()) == 8


def test_shard_map(mesh, sharded):
    apply = jarp.filtered(jax.shard_map)(
        lambda layer, x: (layer(x), layer.name),
        mesh=mesh,
        in_specs=(P("i"), P()),
        out_specs=P("i"),
    )
    for f in (apply, jarp.filter_jit(apply)):
        assert_same(f(sharded, X), (LAYER(X), "layer"), rtol=1e-6)
