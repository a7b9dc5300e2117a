import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from marked import JITS, X, mark, recorded, square
from support import assert_same, primitives

from jarp_eqx.trace import capture, checkpoint, collect, inject


def test_no_equation_without_a_block():
    tree = {"x": X, "m": "m"}
    assert mark(tree) is tree
    assert primitives(square, X) == ["add", "mul"]


@JITS
@pytest.mark.parametrize("x", [2, 2.0, jnp.array(2), jnp.array(2.0)])
def test_blocks_reach_functions_called_before(jit, x):
    f = jit(square)
    assert f(x) == 9
    with collect() as got:
        assert f(x) == 9
    assert got == {"h": [3]}
    with inject(values={"h": [5.0]}):
        assert f(x) == 25
    assert f(x) == 9


@JITS
def test_mixed_trees_with_keys(jit):
    f = jit(lambda x, key: mark({"z": models.Plain(x, "m", key), "a": "text"})["z"])
    with collect() as got:
        first = f(1.0, jax.random.key(1))
    assert_same(got["h"], [{"z": first, "a": "text"}])
    assert list(got["h"][0]) == ["z", "a"]
    with inject(values=got):
        assert_same(f(2.0, jax.random.key(2)), first)


@JITS
def test_inject_keeps_the_type_of_the_value(jit):
    with inject(values={"h": [np.float64(5)]}):
        result = jit(lambda x: mark(x) * jnp.ones((), "bfloat16"))(jnp.asarray(1.0))
    assert_same(result, jnp.bfloat16(5))


@JITS
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"x": np.ones(2, int), "m": "m"}, r"x: shape differs, \(\) vs \(2,\)"),
        ({"x": 1}, "structure differs"),
        ({"x": np.array(1)}, "structure differs"),
        ({"x": "one", "m": "m"}, "x: metadata differs"),
        ({"x": 1.5, "m": "m"}, "x is int32, which cannot hold"),
    ],
)
def test_a_value_that_does_not_fit_raises(jit, value, message):
    f = jit(lambda x: mark({"x": x, "m": "m"})["x"])
    with (
        pytest.raises((TypeError, ValueError), match=message),
        inject(values={"h": [value]}),
    ):
        f(jnp.array(1))
    assert recorded(jax.jit(square), 2) == [3]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("draft", "final"),
        (jnp.sin, jnp.cos),
        (None, 5),
        (3, "three"),
        (("a", "b"), ["c"]),
        ({"rate": 0.1}, {"rate": 0.2, "new": True}),
        ({"x": X, "m": "m"}, {"x": -X, "m": ("a", "b")}),
        (models.Plain(1.0, "m"), models.Plain(2.0, "other", either=jnp.sin)),
    ],
)
def test_eager_code_has_its_metadata_replaced(old, new):
    with (
        inject(values={"h": ["hidden by the inner block"]}),
        inject(values={"h": [new]}),
        collect() as got,
    ):
        assert_same([mark(old), mark(old)], [new, old])
    assert eqx.tree_equal(got["h"][0], new)


def test_metadata_beside_a_number_for_an_array():
    with inject(values={"h": [{"x": 5, "m": "other"}]}):
        result = mark({"x": X[0], "m": "m"})
    assert_same(result, {"x": jnp.float32(5), "m": "other"})


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_traced_code_cannot_have_its_metadata_replaced(transform):
    with (
        pytest.raises(ValueError, match=r"metadata differs.*outside every transform"),
        inject(values={"h": [(X, "final")]}),
    ):
        transform(lambda x: mark((X, "draft"))[0] + x)(X)


def test_an_integer_that_no_block_wants_still_steers_python():
    f = jax.jit(lambda x: jnp.full(checkpoint(2, key="size"), mark(x)))
    with inject(values={"h": [5.0]}):
        assert f(1.0).tolist() == [5, 5]


def test_a_wide_numpy_integer_is_not_recorded_wrapped():
    with pytest.raises(ValueError, match="checkpoint 'h': 1099511627776 does not fit"):
        recorded(mark, np.array(2**40))


def test_the_error_for_a_wide_integer_does_not_show_a_hidden_field():
    class Account(eqx.Module):
        pin: np.ndarray = eqx.field(repr=False)

    with pytest.raises(ValueError, match=r"'h'.*does not fit.*x64") as caught:
        recorded(mark, Account(np.array(2**40)))
    assert str(2**40) not in "".join(traceback.format_exception(caught.value))


def test_a_hidden_field_that_differs_is_named_and_not_shown():
    class Client(eqx.Module):
        token: str = eqx.field(repr=False, static=True)

    first, second = Client("s3cret-1"), Client("s3cret-2")
    with pytest.raises(ValueError, match="token") as by_capture:
        capture(lambda: (mark(first), mark(second)))()
    with (
        pytest.raises(ValueError, match="token") as by_inject,
        inject(values={"h": [second]}),
    ):
        jax.jit(lambda: mark(first))()
    assert "s3cret" not in f"{by_capture.value} {by_inject.value}"


def test_a_numpy_buffer_is_read_at_each_checkpoint():
    def refill():
        buffer = np.zeros((), "float32")
        for i in range(3):
            buffer[...] = i
            mark(buffer)

    assert recorded(refill) == recorded(jax.jit(refill)) == [0, 1, 2]
    assert capture(refill)()[1]["h"].tolist() == [0, 1, 2]


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"write \[value\]"), inject(values={"h": X}):
        pass
    with pytest.raises(TypeError, match="map keys"), inject(values=[1]):
        pass
    with pytest.raises(TypeError, match="`key` must be hashable"):
        checkpoint(X, key=[])


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.jacrev])
def test_collect_inside_a_traced_function_raises(transform):
    with pytest.raises(RuntimeError, match="inside a traced function"):
        transform(lambda x: recorded(mark, x))(X)


@pytest.mark.parametrize("key", ["layer{}".format, lambda i: ("layer", f"{i}")])
def test_a_key_cannot_show_a_traced_index(key):
    def f(x):
        return jax.lax.fori_loop(0, 2, lambda i, x: checkpoint(x, key=key(i)), x)

    with pytest.raises(TypeError, match="use one key for all steps"):
        capture(f)(X)
    with pytest.raises(TypeError, match="use one key for all steps"), collect():
        f(X)
