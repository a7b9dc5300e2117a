import concurrent.futures
import gc
import inspect
import re
import warnings
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_same, counted, frees, primitives

import jarp_eqx as jarp
from jarp_eqx import lax

X = jnp.array([-1.0, 2.0, 3.0])
ITEMS = [4, 5, 6]


@pytest.fixture
def silent():
    with jarp.options(fallback="silent"):
        yield


def add_item(carry):
    return carry[0] + 1, carry[1] + ITEMS[carry[0]]


def unfinished(carry):
    return carry[0] < 3


def sum_items():
    return lax.while_loop(unfinished, add_item, (0, 0))


def test_one_short_warning_at_the_users_line():
    with pytest.warns(jarp.FallbackWarning) as caught:
        results = [sum_items() for _ in range(3)]
    assert_same(results, [(jnp.int32(3), jnp.int32(15))] * 3)
    (warning,) = caught
    line = inspect.getsourcelines(sum_items)[1] + 1
    assert (warning.filename, warning.lineno) == (__file__, line)
    assert re.fullmatch(r"while_loop .*TracerIntegerConv.{,20}", str(warning.message))


def test_each_call_site_warns():
    with pytest.warns(jarp.FallbackWarning) as caught:  # noqa: PT031
        lax.while_loop(unfinished, add_item, (0, 0))
        lax.while_loop(unfinished, add_item, (0, 0))
    assert len(caught) == 2


@pytest.mark.parametrize(
    "term",
    [
        lambda n: X[:n].sum(),
        lambda n: jax.lax.slice_in_dim(X, 0, n).sum(),
        lambda n: jnp.zeros(n).size,
        lambda n: jnp.arange(n).size,
        lambda n: jnp.ones(2).reshape(n, -1).ndim,
        lambda n: (X * n)[X * n > 0].sum(),
        lambda n: {1: 10, 2: 20}[n],
        lambda n: jnp.ones((2, 3, 4)).sum(axis=n).size,
        lambda n: len(f"{n:3d}"),
        lambda n: len("%d" % n),  # noqa: UP031
        lambda n: len([0] * n),
        lambda n: np.zeros(n).size,
        lambda n: jnp.tile(X, n).size,
        lambda n: len(jax.random.split(jax.random.key(0), n)),
        lambda n: int(np.sqrt(n)),
        lambda n: 1 if n > 1 else 2,
    ],
)
def test_want_of_a_concrete_value_falls_back(term):
    with jax.numpy_dtype_promotion("standard"), pytest.warns(jarp.FallbackWarning):
        total = lax.fori_loop(1, 3, lambda n, total: total + term(n), 0.0)
    assert total == term(1) + term(2)


class Mine(Exception):
    pass


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("body", "error"),
    [
        (lambda x: fail(Mine()), Mine),
        (lambda x: fail(TypeError("mine")), TypeError),
        (lambda x: ITEMS[7], IndexError),
        (lambda x: jnp.zeros(2.5), TypeError),
        (lambda x: {[]: 1}, TypeError),
        (lambda x: x[:2], TypeError),
        (lambda x: (x, x), TypeError),
        (lambda x: x + "a", TypeError),
        (lambda x: x * None, TypeError),
        (lambda x: x + [1], TypeError),  # noqa: RUF005
        (lambda x: x < None, TypeError),
        (lambda x: x(), TypeError),
        (lambda x: x.typo, AttributeError),
        (lambda x: {}["typo"], KeyError),
        (lambda x: fail(TypeError(f"bad {x}")), TypeError),
        (lambda x: fail(ValueError(f"bad {x}")), ValueError),
    ],
)
def test_other_errors_propagate_with_no_second_run(body, error):
    body = counted(body)
    with pytest.raises(error):
        lax.fori_loop(0, 2, lambda i, x: body(x), X)
    assert len(body.calls) == 1


def test_a_changing_shape_is_an_error_with_its_path_even_if_metadata_changes():
    for tag in "ab":
        with pytest.raises(TypeError, match=r"\bx\b.*3"):
            lax.fori_loop(
                0, 2, lambda i, c, t=tag: {"x": c["x"][:2], "t": t}, {"x": X, "t": "a"}
            )


def test_an_error_in_the_python_path_stands_alone():
    with pytest.raises(IndexError) as caught:
        lax.fori_loop(0, 4, lambda i, total: total + ITEMS[i], 0)
    assert caught.value.__context__ is None


def test_metadata_that_differs_falls_back():
    with pytest.warns(jarp.FallbackWarning, match=r"between branches \(1: metadata"):
        assert lax.cond(False, lambda: (X, "yes"), lambda: (X, "no"))[1] == "no"
    with pytest.warns(jarp.FallbackWarning, match="between iterations"):
        assert lax.fori_loop(0, 2, lambda i, s: s + "a", "") == "aa"
    with pytest.warns(jarp.FallbackWarning, match="between iterations"):
        assert lax.fori_loop(0, 2, lambda i, log: [*log, "a"], []) == ["a", "a"]


def test_raise_holds_for_calls_that_fell_back_before():
    jitted = jarp.filter_jit(sum_items)
    nested = jarp.filter_jit(lambda: jitted())
    for call in (sum_items, jitted, nested):
        with jarp.options(fallback="silent"):
            assert call() == (3, 15)
        with (
            jarp.options(fallback="raise"),
            pytest.raises(
                jax.errors.TracerIntegerConversionError, match="fallback='raise'"
            ),
        ):
            call()


@pytest.mark.usefixtures("silent")
class TestSilently:
    def test_a_failure_is_remembered(self):
        body = counted(lambda i, x: x + ITEMS[i])
        for _ in range(2):
            lax.fori_loop(0, 3, body, X)
        assert len(body.calls) == 1 + 3 + 3

    def test_an_unrelated_cond_with_a_numpy_operand(self):
        lax.cond(True, lambda i: ITEMS[i], lambda i: 0, 1)
        assert (
            lax.cond(True, lambda x: x.at[0].set(5), lambda x: x, np.zeros(1))[0] == 5
        )

    @pytest.mark.parametrize("other", [jnp.ones(2), jnp.ones(3, int)])
    def test_other_shapes_and_dtypes_still_compile(self, other):
        def branch(x):
            return x * float(x[0]) if (x.shape, x.dtype) == (X.shape, X.dtype) else x

        def call(x):
            return lax.cond(x[0] != 0, branch, jnp.negative, x)

        assert_same(call(X), -X)
        assert_same(jax.jit(call)(other), other)
        assert "cond" in primitives(call, other)

    def test_the_memory_never_decides_whether_a_call_succeeds(self):
        def body(i, x):
            return 2 * x

        # JAX cannot unroll a loop whose bound is an array, nor Python run a traced one.
        assert lax.fori_loop(0, jnp.array(3), body, X[1], unroll=2) == 16
        assert jax.vmap(lambda n: lax.fori_loop(0, n, body, X[1]))(jnp.array([3])) == 16

    def test_clearing_the_caches_forgets_a_failure(self):
        def body(i, x):
            return x + helper(i)

        helper = ITEMS.__getitem__
        assert lax.fori_loop(0, 3, body, 0) == 15
        helper = jnp.array(ITEMS).__getitem__
        jax.clear_caches()
        with jarp.options(fallback="warn"):
            assert_same(lax.fori_loop(0, 3, body, 0), jnp.int32(15))

    def test_the_callers_containers_are_never_mutated(self):
        def body(i, carry):
            carry["seen"].add("x")
            carry["total"][0] += ITEMS[i]
            carry["array"] += 1
            return carry

        start = {"total": [0], "seen": set(), "array": np.zeros(1)}
        result = lax.fori_loop(0, 3, body, start)
        assert_same(start, {"total": [0], "seen": set(), "array": np.zeros(1)})
        expected = {"total": [jnp.int32(15)], "seen": {"x"}, "array": jnp.full(1, 3.0)}
        assert_same(result, expected)

    @pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
    def test_python_cannot_help_under_an_outer_trace(self, transform):
        def pick(i):
            return lax.cond(True, lambda i: ITEMS[i], lambda i: 0, i.sum())

        with pytest.raises(
            jax.errors.TracerIntegerConversionError, match="cannot help"
        ):
            transform(pick)(jnp.zeros(1, int))
        with pytest.raises(
            jax.errors.JAXTypeError, match=r"metadata differs.*cannot help"
        ):
            transform(lambda p: lax.cond(p.all(), lambda: "a", lambda: "b"))(X)

    def test_python_can_help_under_jit_and_grad(self):
        def weigh(x):
            return lax.scan(lambda c, i: (c + x * ITEMS[i], None), 0.0, np.arange(3))[0]

        assert jax.jit(weigh)(2.0) == 30
        assert jax.grad(weigh)(2.0) == 15
        assert jax.grad(jarp.fallback_jit(lambda x: x**2 if x > 0 else x))(3.0) == 6

    def test_an_inner_failure_sends_the_outer_loop_to_python(self):
        def body(i, total):
            return total + lax.cond(i > 0, lambda i: ITEMS[i], lambda i: 0, i)

        assert lax.fori_loop(0, 3, body, 0) == 11

    def test_threads(self):
        def work(n):
            return lax.fori_loop(0, n % 4, add, 0) == sum(ITEMS[: n % 4])

        def add(i, total):
            return total + ITEMS[i]

        with (
            warnings.catch_warnings(action="ignore", category=jarp.FallbackWarning),
            concurrent.futures.ThreadPoolExecutor(4) as pool,
        ):
            assert all(pool.map(work, range(100)))

    def test_a_failed_attempt_donates_nothing(self):
        x = jnp.ones(2)
        jarp.fallback_jit(lambda x: x + float(x[0]), donate="all")(x)
        assert not x.is_deleted()


@pytest.mark.parametrize(
    "call",
    [
        lambda data: lax.fori_loop(0, 2, lambda i, t: t + ITEMS[i] + data[0], 0.0),
        lambda data: jarp.fallback_jit(lambda x: data[0] + float(x))(X[0]),
    ],
)
def test_fresh_lambdas_are_freed_and_warn_once(call):
    alive = []
    with pytest.warns(jarp.FallbackWarning) as caught:  # noqa: PT031
        for _ in range(50):
            data = np.zeros(2**18)
            alive.append(weakref.ref(data))
            call(data)
    del data
    gc.collect()
    assert len(caught) == 1
    assert not any(ref() is not None for ref in alive)


def test_fallback_jit_compiles_when_it_can():
    body = counted(lambda x, k: x * k)
    f = jarp.fallback_jit(body)
    assert_same([f(X, 2), f(X, k=2)], [2 * X] * 2)
    assert len(body.calls) == 1


def test_fallback_jit_on_a_method_with_numpy_arrays():
    class Filter(eqx.Module):
        floor: np.ndarray

        @jarp.fallback_jit
        def keep(self, x):
            return x.at[0].add(1)[x > self.floor]

    with pytest.warns(jarp.FallbackWarning, match="keep ran in Python") as caught:
        assert Filter(np.ones(())).keep(np.array([3.0, 0.0])).tolist() == [4]
    assert caught[0].filename == __file__


def capturing(data):
    return lambda i, *rest: data.sum() * ITEMS[i]


@pytest.mark.usefixtures("silent")
@pytest.mark.parametrize(
    "call",
    [
        lambda f: lax.cond(True, f, f, 1),
        lambda f: lax.switch(0, [f, f], 1),
        lambda f: lax.fori_loop(0, 2, f, 0.0),
        lambda f: jax.jit(lambda: lax.fori_loop(0, 2, f, 0.0))(),
        lambda f: lax.while_loop(lambda i: f(i) < 13, lambda i: i + 1, 0),
        lambda f: lax.scan(lambda c, i: (c, f(i)), 0, np.arange(2)),
        lambda f: lax.map(f, np.arange(2)),
        lambda f: jarp.fallback_jit(f)(np.int32(1)),
        lambda f: jarp.fallback_jit(f, donate="all")(np.int32(1)),
    ],
)
def test_a_failed_trace_frees_the_jax_arrays_that_it_captured(call):
    assert frees(lambda data: call(capturing(data)))


@pytest.mark.usefixtures("silent")
def test_an_array_as_a_dict_key_gets_advice():
    with pytest.raises(TypeError, match=r"write int\(x\)"):
        lax.map(lambda i: {0: 1.0}[i], np.arange(1))
