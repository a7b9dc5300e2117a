import collections
import concurrent.futures
import dataclasses
import functools
import logging
import pickle
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same,
    compilations,
    counted,
    frees,
    primitives,
    python_calls,
    run_python,
)

import jarp_eqx as jarp
from jarp_eqx._transforms import _program

MLP = eqx.nn.MLP(2, 2, 3, 2, key=jax.random.key(0))
X = jnp.ones(2)


class EquinoxStatic(eqx.Module):
    k: object = eqx.field(static=True)


@dataclasses.dataclass(frozen=True)
class Frozen:
    k: object


CARRIERS = {
    "argument": (lambda k: k, lambda k: k),
    "static()": (lambda k: models.Plain(meta=k), lambda m: m.meta),
    "eqx.field": (EquinoxStatic, lambda m: m.k),
    "eqx.field tuple": (lambda k: EquinoxStatic((k,)), lambda m: m.k[0]),
    "frozen dataclass": (Frozen, lambda m: m.k),
    "dict key": (lambda k: {k: None}, lambda d: next(iter(d))),
}


@pytest.mark.parametrize(("wrap", "read"), CARRIERS.values(), ids=CARRIERS)
class TestSameMetadata:
    def test_int_then_float(self, wrap, read):
        f = jarp.filter_jit(lambda x, k: x * read(k))
        with jax.numpy_dtype_promotion("standard"):
            assert f(jnp.int32(2**30), wrap(4)) == 0
            assert f(jnp.int32(2**30), wrap(4.0)) == 4294967296.0

    def test_signed_zero(self, wrap, read):
        f = jarp.filter_jit(lambda x, k: x / read(k))
        assert [f(jnp.ones(()), wrap(k)) for k in (0.0, -0.0)] == [np.inf, -np.inf]


@pytest.mark.parametrize("carrier", ["argument", "static()", "eqx.field"])
def test_a_fresh_nan_traces_once(carrier):
    wrap, read = CARRIERS[carrier]
    body = counted(lambda x, k: x * read(k))
    f = jarp.filter_jit(body)
    assert all(jnp.isnan(f(X, wrap(float("nan")))).all() for _ in range(5))
    assert len(body.calls) == 1


def test_numpy_changed_in_place():
    f, x = jarp.filter_jit(lambda x: (x, x @ x)), np.zeros((256, 256), "f4")
    results = []
    for value in range(4):
        x[:] = value
        results.append(f(x))
    assert [(a[0, 0], b[0, 0]) for a, b in results] == [
        (v, 256 * v * v) for v in range(4)
    ]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "call",
    [
        jarp.filter_jit(jnp.sum),
        jarp.fallback_jit(jnp.sum),
        jarp.composite(lambda x: x.sum(), name="test.sum"),
        lambda buffer: jarp.cond(True, jnp.sum, jnp.sum, buffer),
    ],
)
def test_a_numpy_buffer_that_is_refilled_under_an_outer_jit(call, dtype):
    @jax.jit
    def totals():
        buffer, results = np.zeros(2, dtype), []
        for value in (1, 2, 3):
            buffer[:] = value
            results.append(call(buffer))
        return jnp.stack(results)

    assert totals().tolist() == [2, 4, 6]


def test_agrees_with_equinox_on_mixed_trees():
    def f(model, x, *rest, mode, **extra):
        return {"y": model(x), "model": model, "more": (rest, mode, extra, None, 1.5)}

    args, kwargs = (MLP, np.ones(2, "f4"), 1, X), {"mode": "a", "z": jax.random.key(0)}
    assert_same(jarp.filter_jit(f)(*args, **kwargs), eqx.filter_jit(f)(*args, **kwargs))


def test_one_trace_for_all_spellings_array_kinds_and_wrappers():
    body = counted(lambda x, k, *, m=0, n=0: x * k)
    f = jarp.filter_jit(body)
    f(X, 2, m=1, n=1), f(X, k=2, n=1, m=1), f(k=2, x=np.ones(2, "f4"), m=1, n=1)
    jarp.filter_jit(body)(X, 2, m=1, n=1)
    assert len(body.calls) == 1


def test_a_decorator_with_other_arguments_gets_its_keywords():
    def inner(x, k):
        return x * k

    @functools.wraps(inner)
    def outer(k, x):
        return inner(x, k) + k

    assert jarp.filter_jit(outer)(x=jnp.array(2), k=3) == 9


def test_methods_and_modules():
    class Net(eqx.Module):
        w: jax.Array

        @jarp.filter_jit
        def apply(self, x, sign=1):
            """Apply it."""
            return sign * self.w * x

        def plain(self, x):
            return self.w + x

    assert Net(X * 2).apply(X, sign=-1).tolist() == [-2, -2]
    assert Net.apply(Net(X), X).tolist() == [1, 1]
    assert (Net.apply.__name__, Net.apply.__doc__) == ("apply", "Apply it.")
    assert any(leaf is X for leaf in jax.tree.leaves(Net(X).apply))
    jarp.filter_jit(Net(X).plain)(X)
    other = Net(2 * X)
    with compilations() as seen:
        assert jarp.filter_jit(other.plain)(X).tolist() == [3, 3]
    assert not seen


def test_it_is_a_pytree():
    f = jarp.filter_jit(MLP)
    grads = eqx.filter_grad(lambda f: f(X).sum())(f)
    expected = eqx.filter_grad(lambda f: f(X).sum())(MLP)
    assert_same(jax.tree.leaves(grads), jax.tree.leaves(expected), rtol=1e-6)
    assert_same(jarp.filter_jit(lambda g: g(X))(f), MLP(X), rtol=1e-6)


def test_a_mutable_module_is_read_at_each_call():
    layer = models.layer()
    f = jarp.filter_jit(layer)
    f(jnp.ones(3))
    layer.gain = 0.0
    assert not f(jnp.ones(3)).any()


@pytest.mark.parametrize(
    ("donate", "deleted"),
    [
        ("none", [False, False]),
        ("all", [True, True]),
        ("warn", [True, True]),
        ("all-except-first", [False, True]),
    ],
)
def test_donation(donate, deleted):
    x, y = jnp.ones(2), jnp.ones(3)
    jarp.filter_jit(donate=donate)(lambda x, tag, y: (x + 1, y + 1))(x, "a", y=y)
    assert [x.is_deleted(), y.is_deleted()] == deleted


def test_jit_options_and_bad_ones():
    f = jarp.filter_jit(lambda x, y: x, keep_unused=True)
    assert "%arg1" in f.lower(X, X).as_text()
    assert_same(f(X, X), X)
    with pytest.raises(ValueError, match="must be one of"):
        jarp.filter_jit(len, donate="some")
    with pytest.raises(ValueError, match="static_argnums"):
        jarp.filter_jit(len, static_argnums=0)
    with pytest.raises(TypeError, match="Only a function"):
        jarp.filter_jit(3)


def test_lower_and_compile():
    lowered = jarp.filter_jit(lambda x, k: (x * k, "done")).lower(X, 2)
    compiled = lowered.compile()
    assert_same(compiled(X, k=2), (2 * X, "done"))
    assert isinstance(lowered.lowered, jax.stages.Lowered)
    assert compiled.compiled.cost_analysis() is not None
    with pytest.raises(TypeError, match="k: metadata differs, 2 vs 3"):
        compiled(X, 3)


def test_error_if_raises_at_the_call():
    body = counted(lambda x: jax.jit(lambda x: eqx.error_if(x, x < 0, "negative"))(x))
    f = jarp.filter_jit(body)
    assert f(jnp.array(1)) == 1
    with pytest.raises(eqx.EquinoxRuntimeError, match="negative"):
        f(jnp.array(-1))
    assert len(body.calls) == 1


def test_debug_nans_finds_the_operation():
    with (
        jax.debug_nans(True),
        pytest.raises(FloatingPointError, match="encountered in log"),
    ):
        jarp.filter_jit(lambda x, tag: jnp.log(x) + 1)(-X, "a")


def test_disable_jit():
    f = jarp.filter_jit(lambda x: float(x) if x > 0 else "no")
    with jax.disable_jit():
        assert [f(jnp.array(v)) for v in (1, -1)] == [1.0, "no"]


@pytest.mark.parametrize("clear", [jax.clear_caches, eqx.clear_caches])
def test_clear_caches(clear):
    body = counted(lambda x: x)
    f = jarp.filter_jit(body)
    for _ in range(2):
        f(X), f(X)
        clear()
    assert len(body.calls) == 2


@pytest.mark.parametrize("value", [{1}, bytearray(1), Frozen([])])
def test_an_unhashable_argument_is_named(value):
    def step(x, config):
        return x

    with pytest.raises(
        TypeError, match=r"step\(\) argument config\.tags\.1 is neither"
    ):
        jarp.filter_jit(step)(X, {"tags": [0, value]})


class Scaler:
    def __init__(self, data):
        self.data = data

    def apply(self, x):
        return x + self.data.sum()


@pytest.mark.parametrize(
    "call",
    [
        lambda data: jarp.filter_jit(lambda x: x + data)(jnp.ones(3)),
        lambda data: jarp.filter_jit(Scaler(data).apply)(X),
        lambda data: jarp.filter_jit(jarp.partial(lambda k, x: x * data.sum(), 1))(X),
        lambda data: jarp.filter_jit(lambda: data, donate="all")(),
        lambda data: apply_and_return(lambda: data + 1),
    ],
)
def test_caches_die_with_the_function(call):
    assert frees(call)


@jarp.filter_jit
def apply_and_return(fn):
    return fn(), fn


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(_program, "MAX_PROGRAMS", 8)
    _program.programs.clear()
    f = jarp.filter_jit(lambda k: k)
    assert [f(k) for k in range(20)] == list(range(20))
    assert len(_program.programs) <= 8


def test_threads():
    f = jarp.filter_jit(lambda x, k: (x * k, str(k)))

    def work(i):
        y, label = f(jnp.ones(i % 3), i % 5)
        return y.tolist() == [i % 5] * (i % 3) and label == str(i % 5)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(300)))


def test_inside_other_transforms_with_no_leak():
    f = jarp.filter_jit(lambda x, k: jnp.sin(x) * k)
    with jax.checking_leaks():
        result = jax.jit(jax.vmap(jax.grad(lambda x: f(x, 2))))(X)
    assert_same(result, 2 * jnp.cos(X), rtol=1e-6)
    assert primitives(lambda x: f(x, 2), X).count("jit") == 1


def test_pickle():
    assert pickle.loads(pickle.dumps(models.double)) is models.double
    loaded = pickle.loads(pickle.dumps(jarp.filter_jit(models.layer(), donate="warn")))
    assert_same(loaded.fn, models.layer())


def test_a_scripts_function_goes_to_a_joblib_worker():
    run_python("""
        import pickle, jax.numpy as jnp
        from joblib import Parallel, delayed
        import jarp_eqx as jarp

        @jarp.filter_jit
        def power(x, n):
            return x * power(x, n - 1) if n else 1.0

        @jarp.fallback_jit
        @jarp.filter_grad
        def slope(x, n):
            return power(x, n)

        def job(x):
            return power(x, 2) + slope(x, 2)

        x = jnp.array(3.0)
        calls = [delayed(power)(x, 3), delayed(slope)(x, 3), delayed(job)(x)]
        assert Parallel(2)(calls) == [27, 27, 15]
        assert pickle.loads(pickle.dumps(power)) is power
    """)


def test_the_other_filters_are_equinox_own():
    ours = ("filter_jit", "filter_grad", "filter_value_and_grad")
    names = [n for n in jarp.__all__ if n.startswith("filter_") and n not in ours]
    assert len(names) == 9
    assert all(getattr(jarp, name) is getattr(eqx, name) for name in names)


@pytest.mark.parametrize("jit", [jarp.filter_jit, jarp.fallback_jit])
class TestExplainRetrace:
    def test_logs_the_differences_and_causes_no_retrace(self, jit, caplog):
        body = counted(lambda x, config: x)
        f = jit(body)
        f(X, {"k": 1})
        with jarp.options(explain_retrace=True):
            f(X, {"k": 1})
            assert (len(body.calls), caplog.records) == (1, [])
            f(jnp.ones(3), config={"k": 2})
        assert caplog.record_tuples == [
            (
                "jarp_eqx",
                logging.WARNING,
                "Tracing <lambda> again:\n"
                "  x: shape differs, (2,) vs (3,)\n"
                "  config.k: metadata differs, 1 vs 2",
            )
        ]
        f(X, {"k": 3})
        assert len(caplog.records) == 1

    def test_a_fresh_lambda_is_recognised(self, jit, caplog):
        f = jit(lambda x, activation: activation(x))
        with jarp.options(explain_retrace=True):
            for _ in range(2):
                f(X, lambda x: x)
        assert "activation: metadata differs" in caplog.text
        assert "look alike" in caplog.text

    def test_a_cause_outside_the_arguments(self, jit, caplog):
        f = jit(lambda x: x)
        with jarp.options(explain_retrace=True):
            f(X)
            with jarp.trace.collect():
                f(X)
        assert "no argument differs" in caplog.text


def test_a_new_function_at_a_dead_ones_address_is_not_mistaken_for_it():
    f, kept = jarp.filter_jit(lambda fn: jnp.array(fn())), []
    for n in range(10):

        def constant(n=n):
            return n

        kept.append(f.lower(constant))  # keeps the program after its function dies
        assert f(constant) == n
        del constant


Pair = collections.namedtuple("Pair", "a b")
LEAVES = [
    1,
    1.0,
    True,
    "a",
    None,
    jnp.sin,
    X,
    -X,
    np.ones(2, "f4"),
    Frozen(1),
    Frozen(1.0),
]
trees = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.builds(Pair, inner, inner)
        | st.dictionaries(st.sampled_from("ab"), inner)
        | st.dictionaries(st.sampled_from([0, False]), inner)
        | st.builds(lambda v: models.Plain(None, either=v), inner)
        | st.builds(EquinoxStatic, st.sampled_from([1, 1.0, (1,), (True,), [1]]))
        | st.builds(lambda a, b: jarp.partial(max, a, k=b), inner, inner)
    ),
    max_leaves=3,
)


@settings(max_examples=100)
@given(trees, st.data())
def test_each_call_sees_its_own_arguments_whatever_came_before(tree, data):
    leaves, treedef = jax.tree.flatten(tree)
    similar = treedef.unflatten(
        data.draw(st.sampled_from([x, *LEAVES[:3], X])) for x in leaves
    )
    identity = jarp.filter_jit(lambda tree: tree)
    for given_tree in (tree, tree, similar, similar, data.draw(trees), tree):
        result = identity(given_tree)
        assert jarp.tree.diff(result, given_tree) == []
        assert_same(result, given_tree)


def test_a_warm_call_does_not_flatten():
    def calls(depth):
        mlp = eqx.nn.MLP(2, 2, 2, depth, key=jax.random.key(0))
        f = jarp.filter_jit(lambda model, x, k: k * model(x))
        other = jax.tree.map(lambda x: 2 * x if eqx.is_array(x) else x, mlp)
        f(mlp, X, 1), f(mlp, X, 2)
        assert_same(f(other, x=X, k=1), other(X), rtol=1e-6)
        return python_calls(lambda: (f(other, x=X, k=1), f(other, x=X, k=2)))

    assert calls(8) == calls(2)  # Equinox flattens each layer in Python


def test_calls_with_the_same_metadata_in_other_places_stay_apart():
    f = jarp.filter_jit(lambda tree: tree)
    trees = [{"a": 1}, {"b": 2}, {"b": 1}, {"a": 2}, [X, 1], [2, X], [1, X], [X, 2]]
    for tree in trees * 2:
        assert_same(f(tree), tree)


@dataclasses.dataclass(unsafe_hash=True)
class Changeable:
    k: int


def test_a_hashable_dataclass_that_changes_is_not_stale():
    f, config = jarp.filter_jit(lambda c: jnp.array(c.k)), Changeable(1)
    for config.k in (1, 2, 3):
        assert f(config) == f(Changeable(config.k)) == config.k


def test_a_class_with_its_own_equality_is_trusted():
    @dataclasses.dataclass(frozen=True)
    class Table:
        values: np.ndarray

        def __eq__(self, other):
            return np.array_equal(self.values, other.values)

        def __hash__(self):
            return hash(self.values.tobytes())

    body = counted(lambda table: jnp.sum(table.values))
    f = jarp.filter_jit(body)
    assert [f(Table(np.full(2, v))) for v in (1, 1, 2)] == [2, 2, 4]
    assert len(body.calls) == 2


def slow_sum(x):
    """It runs for far longer than a call takes to return."""
    m = jax.lax.fori_loop(0, 300, lambda _, m: jnp.sin(m), jnp.ones(100_000) + x[0])
    return x.sum() + 0 * m.sum()


def aligned(size):
    """A NumPy array whose memory JAX would share."""
    raw = np.ones(size + 16, "f4")
    return raw[-raw.ctypes.data % 64 // 4 :][:size]


@pytest.mark.parametrize(
    "compiled",
    [
        jarp.filter_jit(slow_sum),
        jarp.filter_jit(slow_sum, keep_unused=True),
        lambda x: jarp.filter_jit(slow_sum).lower(x).compile()(x),
        lambda x: jarp.cond(True, slow_sum, slow_sum, x),
    ],
    ids=["plain", "options", "ahead of time", "cond"],
)
def test_a_numpy_batch_is_copied_and_not_waited_for(compiled):
    for _ in range(5):  # a busy machine may stall between the next lines
        batch = aligned(4096)
        result = compiled(batch)
        is_ready = result.is_ready()
        batch[:] = 0
        assert result == 4096
        if not is_ready:
            break
    assert not is_ready


@pytest.mark.parametrize("options", [{}, {"keep_unused": True}, {"donate": "all"}])
@pytest.mark.parametrize("checks", [False, True])
def test_lowering_and_calling_share_one_compilation(options, checks):
    def f(x):
        return eqx.error_if(x, x[0] < 0, "negative") if checks else x + 1

    jitted, a, b = jarp.filter_jit(f, **options), X + 0, X + 0
    with compilations() as seen:
        jitted.lower(a).compile()(a)
        jitted(b)
    assert len(seen) == 1


@pytest.mark.parametrize("checks", [False, True])
def test_quiet_donation_leaves_the_warning_filters_to_other_threads(checks):
    def total(x):
        warnings.filterwarnings("ignore", f"set meanwhile {len(x)}")
        return (eqx.error_if(x, x[0] < 0, "negative") if checks else x).sum()

    f, count = jarp.filter_jit(total, donate="all"), len(warnings.filters)
    assert [f(jnp.ones(n)) for n in (2, 2, 3)] == [2, 2, 3]
    added = [entry[1].pattern for entry in warnings.filters[:-count]]
    assert added == ["set meanwhile 3", "set meanwhile 2"]


def test_the_program_has_no_more_layers_than_that_of_equinox():
    ours, theirs = (jit(jnp.sin) for jit in (jarp.filter_jit, eqx.filter_jit))
    assert primitives(ours, jnp.ones(1)) == primitives(theirs, jnp.ones(1))
