import concurrent.futures
import gc
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from support import assert_same, compilations, counted, primitives

import jarp_eqx as jarp
from jarp_eqx.trace import _host, checkpoint, collect, inject

JITS = pytest.mark.parametrize(
    "jit", [lambda f: f, jax.jit, eqx.filter_jit, jarp.filter_jit]
)
X = jnp.arange(3.0)


def mark(value):
    return checkpoint(value, key="h")


def square(x):
    h = mark(x + 1)
    return h * h


def recorded(fn, *args):
    with collect() as got:
        fn(*args)
    return [np.asarray(value).tolist() for value in got.get("h", [])]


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


@pytest.mark.parametrize("seven", [7, np.int32(7), jnp.array(7)])
def test_constants_are_recorded_each_time_they_run(seven):
    def branch(p):
        return jax.lax.cond(p, lambda: mark(seven), lambda: mark(seven + 1))

    def loop():
        return jax.lax.scan(lambda c, _: (c, mark(seven)), 0, length=3)

    assert recorded(jax.jit(lambda: mark(seven))) == [7]
    assert recorded(jax.jit(branch), True) == [7]
    assert recorded(jax.jit(loop)) == [7] * 3


def doubling(x):
    return jax.lax.scan(lambda c, _: (2 * mark(c), None), x, length=3)[0]


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (doubling, 1.0, [1, 2, 4]),
        (jax.grad(doubling), 1.0, [1, 2, 4]),
        (jax.grad(jax.checkpoint(doubling)), 1.0, [1, 2, 4]),
        (jax.grad(jax.grad(jax.checkpoint(doubling))), 1.0, [1, 2, 4]),
        (
            lambda x: jarp.while_loop(lambda c: c < 3, lambda c: mark(c) + 1, x),
            0,
            [0, 1, 2],
        ),
        (jax.grad(square), 2.0, [3]),
        (jax.hessian(square), 2.0, [3]),
        (jax.grad(jax.checkpoint(square)), 2.0, [3]),
        (jax.grad(jax.grad(jax.checkpoint(jax.jit(square)))), 2.0, [3]),
        (jax.vmap(square), X, [1, 2, 3]),
        (jax.vmap(jax.grad(square)), X, [1, 2, 3]),
        (jax.vmap(jax.vmap(mark)), jnp.arange(6).reshape(2, 3), [0, 1, 2, 3, 4, 5]),
        (jax.vmap(mark, 1), jnp.arange(4).reshape(2, 2), [[0, 2], [1, 3]]),
    ],
)
def test_once_each_in_order_and_a_replay_gives_the_same(f, x, expected, jit):
    f = jit(f)
    assert recorded(f, x) == expected
    with collect() as got:
        f(x)
    with inject(values=got), collect() as again:
        f(x + 1) if "while" not in primitives(f, x) else f(x)
    assert_same(again, got)


@JITS
def test_mixed_trees_with_keys(jit):
    f = jit(lambda x, key: mark({"z": models.Plain(x, "m", key), "a": "text"})["z"])
    with collect() as got:
        first = f(1.0, jax.random.key(1))
    assert_same(got["h"], [{"z": first, "a": "text"}])
    assert list(got["h"][0]) == ["z", "a"]
    with inject(values=got):
        assert_same(f(2.0, jax.random.key(2)), first)


def test_collections_and_nesting():
    @jax.jit
    def f(x):
        return checkpoint(checkpoint(x, key="a"), key="b", collection="other")

    with collect() as plain, collect(...) as everything:
        f(1)
        with collect("other") as other, inject("other", values={"b": [5]}):
            assert f(2) == 5
        with inject(values={"a": [3, 4]}), inject(..., values={"a": [9]}):
            assert [f(0), f(0), f(0)] == [9, 4, 0]
    assert plain == {"a": [1, 2, 9, 4, 0]}
    assert other == {"b": [5]}
    assert everything == plain | {"b": [1, 5, 9, 4, 0]}


@JITS
def test_inject_in_order_until_the_list_runs_out(jit):
    values = {"h": [10.0, 100.0]}
    with inject(values=values):
        assert jit(doubling)(jnp.array(1.0)) == 400
    with inject(values=values):
        assert jit(jax.vmap(mark))(X).tolist() == [10, 100, 2]
    assert values == {"h": [10.0, 100.0]}


@JITS
def test_gradients_stop_only_at_an_injected_value(jit):
    f = jit(jax.grad(lambda x: x * mark(x)))
    with inject(values={"h": [5.0]}):
        assert [f(jnp.array(2.0)), f(jnp.array(2.0))] == [5, 4]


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


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_values_that_are_left_over_warn(jit):
    def f(x):
        with inject(values={"h": [1.0] * 5}):
            return doubling(x)

    with pytest.warns(UserWarning, match="only 3 of the 5 values for 'h'") as caught:
        jit(f)(1.0)
    assert caught[0].filename == __file__


@JITS
def test_collect_of_a_key_warns(jit):
    f = jit(lambda x: checkpoint(mark(x), key="both", collection="both"))
    with (
        pytest.warns(UserWarning, match=r"'h' is the key.*capture\(f, 'h'\)") as caught,
        collect("h"),
    ):
        f(X)
    assert caught[0].filename == __file__
    with collect("both") as both, collect("never run") as nothing:
        f(X)
    assert (list(both), nothing) == (["both"], {})


@pytest.mark.parametrize("make", [collect, lambda: inject(values={"h": [X]})])
@pytest.mark.parametrize("jit", [jax.jit, jarp.filter_jit])
def test_several_devices_are_refused(make, jit):
    mesh = jax.make_mesh((8,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.ones(8), NamedSharding(mesh, PartitionSpec("i")))
    with pytest.raises(ValueError, match=r"several devices. Use trace.capture"), make():
        jit(mark)(x)


def test_a_key_that_never_matched_warns():
    with (
        pytest.warns(UserWarning, match="'typo'") as caught,
        inject(values={"typo": [1]}),
    ):
        square(1)
    assert caught[0].filename == __file__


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


def test_an_integer_that_no_block_wants_still_steers_python():
    f = jax.jit(lambda x: jnp.full(checkpoint(2, key="size"), mark(x)))
    with inject(values={"h": [5.0]}):
        assert f(1.0).tolist() == [5, 5]


def test_a_wide_numpy_integer_is_not_recorded_wrapped():
    with pytest.raises(ValueError, match="checkpoint 'h': 1099511627776 does not fit"):
        recorded(mark, np.array(2**40))


def test_a_checkpoint_in_a_linear_operator():
    with jax.numpy_dtype_promotion("standard"), collect() as got:
        x, _ = jax.scipy.sparse.linalg.bicgstab(lambda x: mark(2 * x), X)
    assert_same(x, X / 2, rtol=1e-5)
    assert got["h"]


def test_a_checkpoint_in_the_condition_of_our_batched_while_loop():
    f = jax.vmap(lambda x: jarp.while_loop(lambda c: mark(c) < 2, lambda c: c + 1, x))
    with collect():
        assert f(jnp.arange(2)).tolist() == [2, 2]


def test_a_checkpoint_in_the_condition_of_a_batched_jax_while_loop_raises():
    def f(x, limit=2):
        return jax.lax.while_loop(
            lambda c: mark(c[0]) < limit, lambda c: (c[0] + 1, c[1]), x
        )[0]

    with pytest.raises(ValueError, match=r"Use jarp\.while_loop"), collect():
        jax.vmap(f)((X, X))
    assert recorded(jax.vmap(lambda x: f((0, x))), X) == [0, 1, 2]


@pytest.mark.parametrize("outer", [lambda f: f, jax.checkpoint])
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("constant", [False, True])
def test_grad_of_scan_keeps_a_loop_invariant_checkpoint_in_it(outer, inner, constant):
    @jax.value_and_grad
    @outer
    def f(w):
        def step(c, _):
            return c * inner(mark)(X[2] if constant else w), None

        return jax.lax.scan(step, w, length=3)[0]

    w = jnp.float32(2)
    hoists = jax.__version_info__ < (0, 12, 2)
    if hoists and inner is jax.checkpoint and (constant or outer is jax.checkpoint):
        with pytest.raises(RuntimeError, match=r"'h' .* would run it only once"):
            recorded(f, w)
        return
    assert recorded(f, w) == [2, 2, 2]
    assert jarp.trace.capture(f)(w)[1]["h"].tolist() == [2, 2, 2]
    run = TestInjectInsideATrace.patched(f, [5.0])
    assert run(w) == jax.jit(run)(w) == (40, 20 if constant else 60)


class TestInjectInsideATrace:
    @staticmethod
    def patched(f, values):
        def run(x):
            with inject(values={"h": values}):
                return f(x)

        return run

    @pytest.mark.parametrize(
        "f",
        [
            lambda x: square(x) + square(x) + square(x),
            lambda x: (lambda g: g(x) + 2 * g(x) + 3 * g(x))(jax.jit(square)),
            lambda x: (lambda g: g(x) + 2 * g(x) + 3 * g(x))(jax.checkpoint(square)),
            lambda x: jax.vmap(square)(x * X),
            lambda x: jax.lax.scan(
                lambda c, y: (c + x * square(y), mark(c)), x, X, reverse=True
            ),
            jax.grad(doubling),
            jax.grad(jax.checkpoint(doubling)),
        ],
    )
    def test_it_means_the_same_and_needs_no_host(self, f):
        run, x = self.patched(f, [10.0, 100.0]), jnp.array(1.0)
        assert_same(jax.jit(run)(x), run(x))
        assert not jax.make_jaxpr(run)(x).effects

    def test_traced_values_nesting_and_an_outer_collect(self):
        def f(x):
            inner = self.patched(lambda x: mark(x) + mark(x), [10 * x])
            return self.patched(inner, [0.0, 5.0])(x)

        assert (jax.jit(f)(2.0), jax.grad(f)(2.0)) == (25, 10)
        assert recorded(jax.jit(f), 2.0) == [20, 5]

    @JITS
    def test_the_gradient_reaches_an_injected_value(self, jit):
        f = jit(lambda x: mark(x + 1) ** 2)
        assert jax.grad(lambda h: self.patched(f, [h])(2.0))(3.0) == 6

    def test_a_scan_is_not_unrolled(self):
        def program(length):
            def f(x):
                return jax.lax.scan(lambda c, _: (mark(c), c), x, length=length)

            return primitives(self.patched(f, [1.0, 2.0]), 0.0)

        assert program(3) == program(3000)

    def test_one_key_may_have_several_shapes(self):
        f = jax.jit(lambda x: (mark(x), jax.vmap(mark)(x), mark(x[0])))
        result = jax.jit(self.patched(f, [-X, 7.0, 8.0]))(X)
        assert [part.tolist() for part in result] == [[0, -1, -2], [7, 8, 2], 0]

    def test_a_branch_after_the_last_value_is_left_alone(self):
        def f(x):
            return mark(x) + jax.lax.cond(x > 0, mark, square, x)

        assert jax.jit(self.patched(jax.jit(f), [1.0]))(2.0) == 3

    def test_a_branch_cannot_be_counted(self):
        run = self.patched(lambda x: jax.lax.cond(x > 0, mark, square, x), [1.0])
        with pytest.raises(RuntimeError, match="inside `cond`"):
            jax.jit(run)(1.0)

    def test_a_function_with_a_custom_rule_cannot_be_counted(self):
        inner = jax.jit(mark)
        custom = jax.custom_jvp(inner)
        jax.jit(self.patched(inner, [1.0]))(1.0)  # so that it is traced before
        custom.defjvps(lambda tangent, *_: tangent)
        with pytest.raises(RuntimeError, match="inside `custom_jvp_call`"):
            jax.jit(self.patched(custom, [1.0]))(1.0)

    def test_a_traced_integer_is_not_narrowed(self):
        with pytest.raises(TypeError, match="int8, which cannot hold"):
            jax.jit(lambda n: self.patched(mark, [n])(jnp.int8(0)))(300)

    def test_other_checkpoints_are_left_alone(self):
        def f(x):
            other = jax.lax.cond(x > 0, lambda: checkpoint(x, key="other"), lambda: -x)
            return mark(x) + other

        assert jax.jit(self.patched(f, [1.0]))(2.0) == 3


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit, jarp.filter_jit])
def test_later_blocks_compile_nothing_and_leave_nothing(jit):
    body = counted(square)
    f, x = jit(body), jnp.array(2.0)

    def blocks(n):
        with collect(None if n % 2 else ...) as got:
            f(x)
        with inject(values={"h": [float(n)] * (n % 3 + 1)}):
            result, *_ = [f(x) for _ in range(n % 3 + 1)]
        return got["h"][0].item(), result.item(), f(x).item()

    blocks(0)
    with compilations() as seen:
        assert [blocks(n) for n in range(50)] == [(3, n * n, 9) for n in range(50)]
    assert (seen, len(body.calls), _host._slots) == ([], 3, {})
    gc.collect()
    assert not any(type(obj) is _host.Collector for obj in gc.get_objects())


def test_threads_are_isolated():
    f, together = jax.jit(square), threading.Barrier(4)

    def work(n):
        if n == 0:
            together.wait()
            return f(0) == 1
        with collect() as got, inject(values={"h": [n]}):
            together.wait()
            results = [f(10 * n) for _ in range(20)]
        return results[0] == n * n and got == {"h": [n] + [10 * n + 1] * 19}

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_runtime_error_leaves_nothing_behind():
    f = jarp.filter_jit(lambda x: eqx.error_if(mark(x), x < 0, "negative"))
    with pytest.raises(RuntimeError, match="negative"), collect():
        f(-X)
    assert recorded(f, X) == [[0, 1, 2]]


class TestLimits:
    """Behaviour that JAX leaves no way to change. The limits page states each."""

    def test_a_batched_cond_runs_both_branches(self):
        f = jax.vmap(lambda x: jax.lax.cond(x > 0, mark, lambda x: mark(-x), x))
        assert sorted(recorded(f, jnp.array([-1, 2]))) == [-2, -1, 1, 2]

    def test_a_batched_while_keeps_running_finished_lanes(self):
        f = jax.vmap(
            lambda x: jax.lax.while_loop(lambda c: c < 2, lambda c: mark(c) + 1, x)
        )
        assert recorded(f, jnp.array([0, 2])) == [0, 2, 1, 2]

    def test_a_batched_jax_while_miscounts_with_a_jitted_checkpoint_in_its_test(self):
        def f(x):
            return jax.lax.while_loop(
                lambda c: jax.jit(mark)(c) < 2, lambda c: c + 1, x
            )

        with collect():
            assert jax.vmap(f)(jnp.arange(2)).tolist() == [2, 3]

    def test_grad_of_remat_runs_a_while_loop_twice(self):
        @jax.checkpoint
        def f(x):
            return x * jax.lax.while_loop(lambda c: c < 2, lambda c: mark(c) + 1, 0.0)

        assert recorded(jax.grad(f), 2.0) == [0, 1, 0, 1]
        with pytest.raises(AssertionError), inject(values={"h": [5.0]}):
            jax.grad(f)(2.0)

    def test_linearize_runs_a_while_loop_twice(self):
        def f(x):
            return jax.lax.while_loop(lambda c: c < 5, lambda c: 2 * mark(c), x)

        assert recorded(lambda: jax.linearize(f, 2.0)[1](1.0)) == [2, 4, 2, 4]

    def test_a_value_that_vmap_does_not_batch_is_recorded_once(self):
        assert recorded(jax.vmap(lambda x: x + mark(X[1])), X) == [1]

    def test_programs_compiled_ahead_of_time_ignore_blocks(self):
        compiled = jax.jit(square).lower(2.0).compile()
        assert recorded(compiled, 2.0) == []
        with pytest.warns(UserWarning, match="'h'"), inject(values={"h": [5.0]}):
            assert compiled(2.0) == 9
