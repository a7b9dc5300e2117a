import concurrent.futures
import gc
import threading
import weakref

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from marked import JITS, X, doubling, mark, recorded, square
from support import compilations, counted

import jarp_eqx as jarp
from jarp_eqx.trace import checkpoint, collect, inject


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


@pytest.mark.parametrize("jit", [lambda f: f, jax.jit])
def test_values_that_are_left_over_raise(jit):
    def f(x):
        with inject(values={"h": [1.0] * 5}):
            return doubling(x)

    with pytest.raises(ValueError, match="only 3 of the 5 values for 'h'"):
        jit(f)(1.0)


@JITS
def test_collect_of_a_key_raises(jit):
    f = jit(lambda x: checkpoint(mark(x), key="both", collection="both"))
    with (
        pytest.raises(ValueError, match=r"'h' is the key.*capture\(f, 'h'\)"),
        collect("h"),
    ):
        f(X)
    with collect("both") as both, collect("never run") as nothing:
        f(X)
    assert (list(both), nothing) == (["both"], {})


@pytest.mark.parametrize("make", [collect, lambda: inject(values={"h": [X]})])
@pytest.mark.parametrize("jit", [jax.jit, jarp.filter_jit])
def test_several_devices_are_refused(make, jit):
    mesh = jax.make_mesh(
        (8,),
        ("i",),
        axis_types=(jax.sharding.AxisType.Auto,),
        devices=jax.devices("cpu"),
    )
    x = jax.device_put(jnp.ones(8), NamedSharding(mesh, PartitionSpec("i")))
    with pytest.raises(ValueError, match=r"several devices. Use trace.capture"), make():
        jit(mark)(x)


@pytest.mark.parametrize("make", [collect, lambda: inject(values={"h": [X]})])
def test_a_compiled_composite_of_jax_is_refused(make):
    with (
        pytest.raises(ValueError, match=r"lax\.composite.*Use jarp\.composite"),
        make(),
    ):
        jax.jit(jax.lax.composite(square, "test.square"))(X)
    assert recorded(jax.lax.composite(square, "test.square"), 2) == [3]
    assert recorded(jax.jit(jarp.composite(square, name="test.square")), 2) == [3]


@JITS
def test_a_mistyped_key_raises(jit):
    with (
        pytest.raises(ValueError, match=r"the key 'typo'.*trace\.collect"),
        inject(values={"h": [X], "typo": [X]}),
    ):
        jit(square)(X)
    assert recorded(jit(square), X) == [[1, 2, 3]]


def test_an_error_of_the_users_is_not_replaced_by_one_about_unused_values():
    with pytest.raises(ZeroDivisionError), inject(values={"h": [X]}):
        raise ZeroDivisionError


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
        assert [blocks(n) for n in range(12)] == [(3, n * n, 9) for n in range(12)]
    assert (seen, len(body.calls)) == ([], 3)
    with collect() as got:
        f(x)
    alive = weakref.ref(got["h"][0])
    del got
    gc.collect()
    assert alive() is None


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


@pytest.mark.parametrize("make", [collect, lambda: inject(values={"h": [0.0]})])
class TestABackwardPassThatRunsTheCheckpointAgain:
    ONE = jnp.float32(1)
    REFUSAL = r"'h' runs in the backward pass.*without its gradient"

    @staticmethod
    def with_backward_rule(rule):
        custom = jax.custom_vjp(square)
        custom.defvjp(lambda x: (square(x), x), rule)
        return custom

    @JITS
    @pytest.mark.parametrize(
        "rule",
        [
            lambda x, g: jax.vjp(square, x)[1](g),
            lambda x, g: (2 * g * jnp.sqrt(square(x)),),
        ],
    )
    def test_it_is_refused(self, make, jit, rule):
        f = jit(jax.grad(self.with_backward_rule(rule)))
        with pytest.raises(RuntimeError, match=self.REFUSAL), make():
            f(self.ONE)
        assert f(self.ONE) == 4

    @JITS
    @pytest.mark.parametrize("through_vjp", [False, True])
    def test_so_is_a_jitted_function_that_was_traced_before(
        self, make, jit, through_vjp
    ):
        jitted = jax.jit(square)

        def rule(x, g):
            return jax.vjp(jitted, x)[1](g) if through_vjp else (g * jitted(x),)

        with make():
            jax.grad(jitted)(self.ONE), jitted(self.ONE)
        with pytest.raises(RuntimeError, match=self.REFUSAL), make():
            jit(jax.grad(self.with_backward_rule(rule)))(self.ONE)

    def test_one_that_uses_a_saved_value_is_not(self, make):
        custom = jax.custom_vjp(square)
        custom.defvjp(lambda x: (square(x), 4.0), lambda slope, g: (slope * g,))
        with make():
            assert jax.grad(custom)(self.ONE) == 4

    @pytest.mark.parametrize("mark", [mark, jax.jit(mark)], ids=["plain", "jitted"])
    def test_a_diffrax_solve(self, make, mark):
        def solve(y0):
            term = diffrax.ODETerm(lambda t, y, _: -mark(y))
            return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, y0).ys[0]

        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            with pytest.raises(RuntimeError, match=self.REFUSAL), make():
                jax.grad(solve)(self.ONE)
            assert recorded(solve, self.ONE) == [0.75**step for step in range(4)]
