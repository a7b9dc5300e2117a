import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from jax.sharding import PartitionSpec as P
from support import assert_same, compilations, counted, frees

import jarp_eqx as jarp

X = jnp.arange(3.0)


def apply(model, mode, x):
    return {"y": model(x) * (2 if mode == "train" else 1), "mode": mode.upper()}


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_metadata_returns_from_a_cached_trace(transform):
    body = counted(apply)
    for mode in ["train", "train", "test", "train"]:
        result = jarp.filtered(transform)(body)(models.layer(), mode, x=X)
        assert_same(result, apply(models.layer(), mode, X), rtol=1e-6)
    assert len(body.calls) == 2


def test_in_axes_out_axes_and_argnums():
    xs = jnp.stack([X, -X])
    batched = jarp.filtered(jax.vmap)(
        apply, (None, None, 0), out_axes={"y": 1, "mode": None}
    )
    expected = jax.vmap(models.layer(), out_axes=1)(xs)
    assert_same(batched(models.layer(), "test", xs), {"y": expected, "mode": "TEST"})

    def loss(mode, state):
        return state["model"](X).sum(), mode

    state = {"model": models.layer(), "label": "a"}
    grad = jarp.filtered(functools.partial(jax.grad, argnums=1, has_aux=True))(loss)
    expected = eqx.filter_grad(lambda state: loss("m", state)[0])(state)
    assert_same(grad("m", state), (expected, "m"))


def test_shard_map():
    mesh = jax.make_mesh(
        (8,),
        ("i",),
        axis_types=(jax.sharding.AxisType.Auto,),
        devices=jax.devices("cpu"),
    )
    total = jarp.filtered(jax.shard_map)(
        lambda x, axis: (jax.lax.psum(x, axis), "summed"),
        mesh=mesh,
        in_specs=(P("i"), None),
        out_specs=P(),
    )
    assert_same(total(jnp.arange(8), "i"), (jnp.array([28]), "summed"))


def test_transforms_written_by_users_stack():
    log = []

    def spy(name, fn):
        def wrapped(*args):
            log.append((name, "in", args[1], len(jax.tree.leaves(args))))
            fn(*args)
            result = fn(*args, "extra")
            log.append((name, "out", len(jax.tree.leaves(result))))
            return jax.tree.map(jnp.negative, result)

        return wrapped

    inner, outer = (jarp.filtered(functools.partial(spy, name)) for name in "io")
    assert_same(inner(lambda x, *tags: (x, tags))(X, "a"), (-X, ("a", "extra")))
    log.clear()
    assert_same(outer(inner(lambda x, tag, *_: (x, tag)))(X, "a"), (X, "a"))
    assert log[0] == ("o", "in", None, 1)
    assert log[1] == ("i", "in", None, 1)
    assert log[-2:] == [("i", "out", 1), ("o", "out", 1)]


def test_a_stack_of_jax_transforms_compiles_once():
    f = jarp.filtered(jax.grad)(lambda x, k: x**k)
    f = jarp.filtered(jax.jit)(jarp.filtered(jax.vmap)(f))
    assert f(X, 2).tolist() == [0, 2, 4]
    with compilations() as seen:
        f(X, 2)
    assert not seen
    assert f(X, 3).tolist() == [0, 3, 12]


def test_a_module_as_the_function_is_never_stale():
    layer = models.layer()
    f = jarp.filtered(jax.jit)(layer)
    for bias in ([1.0, 1.0], [2.0, 2.0], [3.0, 3.0]):
        layer.bias = bias
        assert_same(f(X), layer(X), rtol=1e-6)
    with jax.checking_leaks():
        grads = jax.grad(lambda m: jarp.filtered(jax.checkpoint)(m)(X).sum())(layer)
    assert grads.bias.tolist() == [1, 1]


def test_methods_and_metadata_that_changes_in_place():
    class Tool:
        @jarp.filtered(jax.jit)
        def scale(self, x, tags):
            return x * len(tags)

    tool, tags = Tool(), {"a"}
    assert_same(tool.scale(X, tags), X)
    tags.add("b")
    assert_same(tool.scale(X, tags), 2 * X)


@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint, jax.vmap])
def test_caches_die_with_the_function(transform):
    def call(data):
        jarp.filtered(transform)(lambda x, tag: (x + data, tag))(X, "a")

    assert frees(call)


def test_a_function_among_the_arguments_comes_back_and_is_freed():
    f = jarp.filtered(jax.jit)(lambda x, act: (act(x), act))
    assert f(X, jnp.negative)[1] is jnp.negative
    assert frees(lambda data: f(X, lambda x: x + data))


def test_a_rule_that_runs_after_its_function_was_freed_says_so():
    def with_rule(fn):
        custom = jax.custom_jvp(fn)
        custom.defjvp(lambda primals, tangents: (fn(*primals), tangents[0]))
        return custom

    f = jax.jit(lambda x: jarp.filtered(with_rule)(lambda x: x * x)(x))
    with pytest.raises(ReferenceError, match="Keep the function"):
        jax.grad(f)(3.0)


def test_bad_transforms():
    with pytest.raises(TypeError, match="takes a transform"):
        jarp.filtered("jit")
    with pytest.raises(ValueError, match="changed the structure"):
        jarp.filtered(lambda fn: lambda x: fn([x]))(lambda x: x)({"a": "m"})


def test_results_of_two_calls_have_one_structure():
    def either_sign(fn):
        return lambda x, tag: jax.lax.cond(
            x > 0, lambda: fn(x, tag), lambda: fn(-x, tag)
        )

    absolute = jarp.filtered(either_sign)(lambda x, tag: (x, tag))
    assert absolute(-X[2], "a") == (2, "a")


def test_options_that_name_arguments():
    x = jnp.ones(2)
    jarp.filtered(jax.jit)(lambda x, tag: x + 1, donate_argnames="x")(x, "a")
    assert x.is_deleted()
