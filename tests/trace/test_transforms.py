"""`capture`, `patch` and `grad`, against functions rewritten by hand."""

import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_same, compilations, primitives

import jarp_eqx as jarp
from jarp_eqx import trace
from jarp_eqx.trace import capture, checkpoint, collect, inject, patch

X = jnp.arange(1.0, 4.0)
WEIGHTS = jnp.sin(jnp.arange(36.0)).reshape(4, 3, 3)
JITS = pytest.mark.parametrize("jit", [lambda f: f, jax.jit], ids=["eager", "jit"])


def mark(value):
    return checkpoint(value, key="h")


def close(actual, expected):
    assert_same(actual, expected, rtol=1e-5)


def by_hand(x, edit=lambda h, n: h):
    """The oracle: a loss, and the values that the marked versions mark."""
    values = []
    for n, weight in enumerate(WEIGHTS):
        values.append(edit(weight @ x, n))
        x = jnp.tanh(values[-1]) + x
    return jnp.sum(x**2), jnp.stack(values)


def gradients_by_hand(x, edit=lambda h, n: h):
    def loss(offsets):
        return by_hand(x, lambda h, n: edit(h, n) + offsets[n])[0]

    return jax.grad(loss)(jnp.zeros((4, 3)))


def layer(x, weight):
    return jnp.tanh(mark(weight @ x)) + x


def looped(x, layer=layer):
    for weight in WEIGHTS:
        x = layer(x, weight)
    return jnp.sum(x**2)


def scanned(x, layer=layer, weights=WEIGHTS, scan=jax.lax.scan, **options):
    x, _ = scan(lambda x, weight: (layer(x, weight), None), x, weights, **options)
    return jnp.sum(x**2)


def nested(x):
    def pair(x, weights):
        return jax.lax.scan(lambda x, w: (layer(x, w), None), x, weights)[0]

    return scanned(x, pair, WEIGHTS.reshape(2, 2, 3, 3)[::-1], reverse=True)


def indexed(loop):
    return lambda x: jnp.sum(loop(0, 4, lambda i, x: layer(x, WEIGHTS[i]), x) ** 2)


DOTS = jax.checkpoint_policies.dots_saveable
MODELS = {
    "loop": looped,
    "scan": scanned,
    "reversed": lambda x: scanned(x, weights=WEIGHTS[::-1], reverse=True, unroll=3),
    "nested": nested,
    "around a scan": lambda x: scanned(layer(x, WEIGHTS[0]), weights=WEIGHTS[1:]),
    "fori_loop": indexed(jax.lax.fori_loop),
    "our fori_loop": indexed(jarp.fori_loop),
    "our scan": lambda x: scanned(x, scan=jarp.lax.scan),
    "shared jit": lambda x: looped(x, jax.jit(layer)),
    "filter_jit": jarp.filter_jit(scanned),
    "eqx.filter_jit": eqx.filter_jit(scanned),
    "remat": lambda x: scanned(x, jax.checkpoint(layer, policy=DOTS)),
    "composite": lambda x: looped(x, jarp.composite(layer, name="test.layer")),
}


def scale(h, n):
    return h * jnp.asarray(n + 2, h.dtype) / 3


@pytest.mark.parametrize("f", MODELS.values(), ids=MODELS)
def test_every_way_to_write_the_layers_gives_the_same(f):
    f(X)  # so that it is compiled before
    loss, values = by_hand(X)
    close(capture(f, "h")(X), (loss, {"h": values}))
    close(patch(f, {"h": scale})(X), by_hand(X, scale)[0])
    close(trace.grad(f, "h")(X), {"h": gradients_by_hand(X)})
    close(f(X), loss)


def test_a_replay_of_a_captured_run():
    _, clean = capture(scanned)(X)
    replayed = capture(patch(looped, {"h": lambda h, n: clean["h"][n]}))(-X)
    close(replayed[1], clean)


@pytest.mark.parametrize(
    "transform", [capture, trace.grad, lambda f: patch(f, {"h": scale})]
)
def test_the_program_does_not_grow_with_the_steps_and_needs_no_host(transform):
    def program(steps):
        f = jax.jit(lambda x: scanned(x, weights=jnp.ones((steps, 3, 3))))
        assert not jax.make_jaxpr(transform(f))(X).effects
        return primitives(transform(f), X)

    assert program(3) == program(3000)
    assert not any(name.startswith("jarp") for name in program(3))


def test_keys_and_collections():
    def f(x):
        x = checkpoint(checkpoint(x, key=("b", 1)) + 1, key="a")
        return checkpoint(2 * x, key="a", collection="other").sum()

    def found(*keys, **options):
        values = capture(f, *keys, **options)(X[0])[1]
        return [(key, value.tolist()) for key, value in values.items()]

    assert found() == [(("b", 1), [1]), ("a", [2])]
    assert found("a") == [("a", [2])]
    assert found(collection="other") == [("a", [4])]
    assert found("a", collection=...) == [("a", [2, 4])]
    assert patch(f, {"a": lambda a, n: -a}, collection="other")(X[0]) == -4
    assert patch(f, {})(X[0]) == 4
    assert trace.grad(f, collection=...)(X[0])["a"].tolist() == [2, 1]
    assert capture(jnp.sin)(X)[1] == {}


class TestValues:
    @staticmethod
    def f(layer, key, *, label):
        def step(state, _):
            state = mark({"x": layer(state["x"]), "unit": "m"} | state["rest"])
            key, i = jax.random.fold_in(state["key"], 1), state["i"] + 1
            return {"x": state["x"], "rest": {"key": key, "i": i}}, None

        init = {"x": X, "rest": {"key": key, "i": jnp.int8(0)}}
        last, _ = jax.lax.scan(step, init, length=2, reverse=True)
        return {"label": label, "sum": last["x"].sum(), **last["rest"]}

    LAYER, KEY = models.Layer(WEIGHTS[0], X, activation=jnp.positive), jax.random.key(0)

    @pytest.mark.parametrize("jit", [lambda f: f, jarp.filter_jit])
    def test_capture_of_mixed_trees(self, jit):
        result, values = jit(capture(self.f))(self.LAYER, self.KEY, label="a")
        close(result, self.f(self.LAYER, self.KEY, label="a"))
        expected = {
            "x": jnp.stack([self.LAYER(X), self.LAYER(self.LAYER(X))]),
            "unit": "m",
            "key": jnp.stack([self.KEY, jax.random.fold_in(self.KEY, 1)]),
            "i": jnp.arange(2, dtype="int8"),
        }
        close(values["h"], expected)

    def test_patch_of_keys_and_integers(self):
        def edit(value, n):
            return value | {"key": jax.random.key(7), "i": 5}

        result = patch(self.f, {"h": edit})(self.LAYER, self.KEY, label="a")
        assert list(result) == ["label", "sum", "i", "key"]
        assert_same(result["key"], jax.random.fold_in(jax.random.key(7), 1))
        assert_same(result["i"], jnp.int8(6))

    def test_grad_of_mixed_trees(self):
        def loss():
            return self.f(self.LAYER, self.KEY, label="a")["sum"]

        found = trace.grad(loss)()["h"]
        close(found["x"], jnp.stack([WEIGHTS[0].sum(0), jnp.ones(3)]))
        assert found["unit"] == "m"
        for name in ("key", "i"):
            assert (found[name].shape, found[name].dtype) == ((2,), jax.dtypes.float0)

    def test_lone_numbers(self):
        def f(x):
            return jnp.full(checkpoint(2, key="size"), x).sum() * mark(3.0)

        values = capture(f)(1.0)[1]
        assert (values["size"].tolist(), values["h"].tolist()) == ([2], [3])
        assert trace.grad(f)(1.0)["h"].tolist() == [2]
        assert patch(f, {"h": lambda h, n: h + 1})(1.0) == 8
        assert patch(lambda: mark(1), {"h": lambda h, n: h + 1})() == 2

    @pytest.mark.parametrize("new", [np.float64(5), 5, jnp.bfloat16(5)])
    def test_an_edit_keeps_the_type_of_the_value(self, new):
        def f(x):
            return mark(x) * jnp.ones((), "bfloat16"), mark(x)

        result = patch(f, {"h": lambda h, n: new})(jnp.asarray(1.0))
        assert_same(result, (jnp.bfloat16(5), jnp.float32(5)))
        assert result[1].weak_type

    def test_weak_and_strong_values_share_a_key(self):
        assert capture(lambda: mark(1.0) + mark(X[1]))()[1]["h"].tolist() == [1, 2]

    def test_a_constant_result_is_a_jax_array(self):
        assert isinstance(capture(jax.grad(mark))(2.0)[0], jax.Array)

    def test_a_scan_of_no_steps(self):
        def f(x):
            return scanned(x, weights=WEIGHTS[:0])

        assert capture(f, "h")(X)[1]["h"].shape == trace.grad(f)(X)["h"].shape == (0, 3)
        assert patch(f, {"h": scale})(X) == 14

    def test_a_value_that_nothing_uses(self):
        @jax.jit
        @jax.checkpoint
        def f(x):
            mark(2 * x)
            return x.sum()

        for g in (f, jax.grad(f)):
            assert_same(capture(g)(X)[1], {"h": 2 * X[None]})
        assert_same(trace.grad(f)(X), {"h": jnp.zeros((1, 3))})

    def test_a_loop_that_falls_back_to_python(self):
        def f(x):
            return jarp.fori_loop(
                0, 3, lambda i, c: (2 * mark(c[0]), c[1] + "!"), (x, "")
            )

        with jarp.options(fallback="silent"):
            result, values = capture(f)(X[0])
        assert (result, values["h"].tolist()) == ((8, "!!!"), [1, 2, 4])


class TestVmap:
    BATCH = jnp.cos(jnp.arange(18.0)).reshape(2, 3, 3)

    @pytest.mark.parametrize("f", [looped, scanned])
    def test_inside_and_outside(self, f):
        def twice(f):
            return jax.vmap(jax.vmap(f), 1)

        values = twice(by_hand)(self.BATCH)[1]
        close(twice(capture(f))(self.BATCH)[1]["h"], values)
        close(capture(twice(f))(self.BATCH)[1]["h"], jnp.moveaxis(values, 2, 0))
        gradients = twice(gradients_by_hand)(self.BATCH)
        close(twice(trace.grad(f))(self.BATCH)["h"], gradients)
        inside = trace.grad(lambda x: twice(f)(x).sum())(self.BATCH)
        close(inside["h"], jnp.moveaxis(gradients, 2, 0))

    def test_an_edit_sees_only_the_axes_inside(self):
        shapes = []

        def edit(h, n):
            shapes.append(h.shape)
            return h[::-1]

        assert_same(
            patch(jax.vmap(mark, 1, 1), {"h": edit})(WEIGHTS[0]), WEIGHTS[0, :, ::-1]
        )
        assert_same(jax.vmap(patch(mark, {"h": edit}))(WEIGHTS[0]), WEIGHTS[0, :, ::-1])
        assert shapes == [(3, 3), (3,)]

    @pytest.mark.parametrize(
        "wrap",
        [
            lambda f: f,
            jax.jit,
            jax.checkpoint,
            lambda f: lambda x: jax.lax.map(f, x[None])[0],
        ],
    )
    def test_a_value_that_is_not_batched_gets_the_axis_too(self, wrap):
        def f(xs):
            return jax.vmap(lambda x: mark(wrap(mark)(X[1]) * x))(xs).sum()

        assert capture(f)(X)[1]["h"].tolist() == [[2, 2, 2], [2, 4, 6]]
        assert trace.grad(f)(X)["h"].tolist() == [[1, 2, 3], [1, 1, 1]]
        first = patch(f, {"h": lambda h, n: jnp.where(n == 0, X, h)})
        assert first(X) == 14

    def test_jacfwd_has_a_vmap_in_it(self):
        assert_same(capture(jax.jacfwd(mark))(X)[1]["h"], jnp.tile(X, (1, 3, 1)))

    def test_capture_leaves_such_a_value_unbatched(self):
        f = jax.vmap(lambda x: mark(X[1]), out_axes=None)
        assert_same(capture(f)(X), (X[1], {"h": jnp.full((1, 3), 2.0)}))


class TestDerivatives:
    @pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
    def test_through_an_edit_and_to_what_it_closes_over(self, derivative):
        def ours(x, w):
            return patch(MODELS["remat"], {"h": lambda h, n: jnp.sin(h) * w[n]})(x)

        def theirs(x, w):
            return by_hand(x, lambda h, n: jnp.sin(h) * w[n])[0]

        arguments = X, jnp.arange(4.0)
        close(*(derivative(f, (0, 1))(*arguments) for f in (ours, theirs)))

    def test_none_reaches_a_value_that_was_replaced(self):
        f = patch(lambda x: x + mark(jnp.sqrt(x)), {"h": lambda h, n: 1.0})
        assert jax.grad(f)(0.0) == 1

    def test_of_captured_values_and_of_gradients(self):
        close(
            jax.jacrev(lambda x: capture(scanned)(x)[1]["h"])(X),
            jax.jacrev(lambda x: by_hand(x)[1])(X),
        )
        close(jax.jacfwd(trace.grad(scanned))(X)["h"], jax.jacfwd(gradients_by_hand)(X))

    @pytest.mark.parametrize("name", ["scan", "nested", "remat", "shared jit"])
    @pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
    def test_capture_of_a_gradient_sees_each_value_once(self, name, wrap):
        expected = jax.grad(lambda x: by_hand(x)[0])(X), {"h": by_hand(X)[1]}
        close(capture(jax.grad(wrap(MODELS[name])))(X), expected)

    def test_a_remat_policy_and_tags_survive(self):
        def f(x):
            with trace.tag("all"):
                return MODELS["remat"](x)

        found = list(trace.tagged(jax.make_jaxpr(capture(f))(X)))
        assert [e.params["policy"] for e, _ in found if "policy" in e.params] == [DOTS]
        assert [tags for e, tags in found if e.primitive.name == "tanh"] == [{"all"}]

    @pytest.mark.parametrize(
        "transform", [trace.grad, lambda f: patch(f, {"h": scale})]
    )
    @pytest.mark.parametrize(
        "f",
        [
            lambda x: jax.grad(jax.jit(scanned))(x).sum(),
            lambda x: jax.jacfwd(looped)(x),
            lambda x: trace.grad(scanned)(x)["h"].sum(),
            lambda x: jax.linear_transpose(mark, x)(x)[0].sum(),
        ],
    )
    def test_editing_a_function_that_differentiates_is_refused(self, transform, f):
        with pytest.raises(RuntimeError, match=r"'h'.* Put patch inside"):
            transform(f)(X)

    def test_but_not_if_it_differentiates_elsewhere(self):
        f = jax.grad(lambda w, x: jnp.sin(w) * mark(x))
        assert patch(f, {"h": lambda h, n: 3 * h})(0.0, 2.0) == 6


def first_is_x(h, n):
    return X if n == 0 else h


class TestNesting:
    def test_in_each_other(self):
        def shift(h, n):
            return h + 1

        patched = patch(scanned, {"h": scale})
        loss, values = by_hand(X, scale)
        close(capture(patched)(X), (loss, {"h": values}))
        close(patch(capture(scanned), {"h": scale})(X), (loss, {"h": values}))
        close(trace.grad(patched)(X)["h"], gradients_by_hand(X, scale))
        close(
            patch(patched, {"h": shift})(X),
            by_hand(X, lambda h, n: scale(h, n) + 1)[0],
        )
        (_, inner), outer = capture(capture(scanned))(X)
        close(inner, outer)
        gradients, values = capture(trace.grad(scanned))(X)
        close((gradients["h"], values["h"]), (gradients_by_hand(X), by_hand(X)[1]))

    def test_each_counts_from_its_own_start(self):
        inner = patch(mark, {"h": lambda h, n: h + n + 1})
        values = capture(lambda x: inner(inner(mark(x))))(jnp.int32(0))[1]
        assert values["h"].tolist() == [0, 1, 2]

    def test_a_checkpoint_in_an_edit_belongs_to_the_outer_tools(self):
        f = patch(mark, {"h": lambda h, n: 2 * mark(h)})
        assert capture(f)(X[0])[1]["h"].tolist() == [1, 2]

    @JITS
    def test_in_blocks(self, jit):
        with collect() as got:
            jit(patch(scanned, {"h": scale}))(X)
        close(np.stack(got["h"]), by_hand(X, scale)[1])
        with inject(values={"h": [X]}), collect() as got:
            values = jit(capture(scanned))(X)[1]["h"]
        close((values, np.stack(got["h"])), (by_hand(X, first_is_x)[1],) * 2)
        with inject(values={"h": [X]}):
            close(jit(trace.grad(scanned))(X)["h"], gradients_by_hand(X, first_is_x))

    def test_around_inject(self):
        def f(x):
            with inject(values={"h": [X]}):
                return scanned(x)

        close(capture(f)(X)[1]["h"], by_hand(X, first_is_x)[1])
        close(trace.grad(f)(X)["h"], gradients_by_hand(X, first_is_x))

    def test_in_an_inject_block_inside_a_trace(self):
        @jax.jit
        def f(x):
            with inject(values={"h": [X]}):
                return capture(trace.grad(scanned))(x)

        gradients, values = f(-X)
        close(values["h"], by_hand(-X, first_is_x)[1])
        close(gradients["h"], gradients_by_hand(-X, first_is_x))

    def test_with_jit_disabled(self):
        with jax.disable_jit():
            close(capture(jax.jit(scanned))(X)[1]["h"], by_hand(X)[1])


class TestCompilation:
    def test_eager_calls_reuse_programs_and_see_what_changed(self):
        f = jax.jit(scanned)

        def results(x, factors):
            edits = {"h": lambda h, n: jax.nn.silu(h) * factors[n]}
            return capture(f)(x), trace.grad(f)(x), patch(f, edits)(x)

        results(X, jnp.ones(4))
        x, factors = -X, jnp.arange(4.0)
        with compilations() as seen:
            found = results(x, factors)
        assert seen == []
        close(found[2], by_hand(x, lambda h, n: jax.nn.silu(h) * factors[n])[0])

    def test_a_variable_that_an_edit_closes_over_is_read_on_each_call(self):
        factor = None
        f = patch(jax.jit(mark), {"h": lambda h, n: 1 / (h * factor)})
        for factor in (1.0, 2.0, 0.0, -0.0):
            assert f(X[0]) == 1 / (X[0] * factor)

    def test_nothing_is_kept_alive(self):
        def run(x, in_function, in_edit):
            f = jax.jit(lambda x: scanned(x * in_function))
            patch(f, {"h": lambda h, n: h + in_edit})(x)
            return list(map(weakref.ref, (x, in_function, in_edit)))

        alive = run(X + 1, X + 2, X + 3)
        gc.collect()
        assert [ref() for ref in alive] == [None] * 3

    def test_other_checkpoints_and_composites_are_left_as_they_are(self):
        other = jarp.composite(lambda x: checkpoint(-x, key="other"), name="test.other")

        def f(x):
            return jax.vmap(lambda x: jax.lax.cond(x > 1, other, jnp.sin, x))(
                other(mark(x))
            )

        lowered = jax.jit(capture(f, "h")).lower(X).as_text()
        assert "stablehlo.composite" in lowered


class TestSharding:
    @pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=str)
    def mesh(self, request):
        return jax.make_mesh((2,), ("i",), (request.param,), devices=jax.devices("cpu"))

    BATCH = jnp.cos(jnp.arange(12.0)).reshape(4, 3)

    @JITS
    @pytest.mark.parametrize("in_mesh", [False, True])
    def test_values_and_shardings(self, mesh, jit, in_mesh):
        def f(x):
            return jax.vmap(MODELS["around a scan"])(x)

        def check(found, expected, *spec):
            close(np.asarray(found), expected)
            sharding = NamedSharding(mesh, P(*spec))
            assert found.sharding.is_equivalent_to(sharding, found.ndim)

        x, ones = (
            jax.device_put(self.BATCH, NamedSharding(mesh, P("i"))),
            np.ones((4, 3)),
        )
        with jax.set_mesh(mesh if in_mesh else None):
            values = jit(capture(f))(x)[1]["h"]
            # As `jax.grad` does, it needs `jit` or a mesh for explicit shardings.
            gradient = trace.grad(lambda x: f(x).sum())
            gradients = (jit if in_mesh else jax.jit)(gradient)(x)["h"]
            patched = jit(patch(f, {"h": lambda h, n: ones}))(x)
            replayed = jit(lambda x, v: patch(f, {"h": lambda h, n: v[n]})(x))(
                x, values
            )
        losses, expected = jax.vmap(by_hand, out_axes=(0, 1))(self.BATCH)
        check(values, expected, None, "i")
        check(gradients, jax.vmap(gradients_by_hand, out_axes=1)(self.BATCH), None, "i")
        check(
            patched,
            jax.vmap(lambda x: by_hand(x, lambda h, n: ones[0].astype("f4"))[0])(
                self.BATCH
            ),
            "i",
        )
        check(replayed, losses, "i")

    def test_one_key_with_several_shardings(self, mesh):
        def f(x):
            return (
                mark(jnp.ones((4, 3)))
                * mark(x)
                * mark(jax.device_put(x, NamedSharding(mesh, P())))
            )

        x = jax.device_put(self.BATCH, NamedSharding(mesh, P("i")))
        close(np.asarray(capture(f)(x)[1]["h"][1]), self.BATCH)
        close(np.asarray(patch(f, {"h": lambda h, n: x})(x)), self.BATCH**3)
        gradients = jax.jit(trace.grad(lambda x: f(x).sum()))(x)
        close(np.asarray(gradients["h"][1]), self.BATCH)

    def test_the_shardings_of_an_inner_jit_stay(self):
        mesh = jax.make_mesh((2,), ("i",), (AxisType.Auto,), devices=jax.devices("cpu"))
        sharding = NamedSharding(mesh, P("i"))
        result, _ = capture(jax.jit(mark, out_shardings=sharding))(self.BATCH)
        assert result.sharding == sharding

    def test_shard_map_is_refused_inside_and_works_outside(self, mesh):
        def mapped(f, out):
            return jax.shard_map(f, mesh=mesh, in_specs=P("i"), out_specs=out)

        x = jax.device_put(self.BATCH, NamedSharding(mesh, P("i")))
        with pytest.raises(RuntimeError, match=r"'h'.* `shard_map`.* function inside"):
            capture(mapped(mark, P("i")))(x)
        gradient = trace.grad(lambda x: jax.vmap(scanned)(x).sum())
        found = jax.jit(mapped(gradient, P(None, "i")))(x)["h"]
        close(np.asarray(found), jax.vmap(gradients_by_hand, out_axes=1)(self.BATCH))


def with_custom_jvp(x):
    custom = jax.custom_jvp(jax.jit(mark))
    custom.defjvps(lambda tangent, *_: tangent)
    return custom(x)


def with_custom_vjp(x):
    custom = jax.custom_vjp(mark)
    custom.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))
    return custom(x)


def with_custom_root(x):
    def solve(f, guess):
        return mark(guess - f(guess))

    return jax.lax.custom_root(lambda y: y - x, x, solve, lambda g, y: y)


def branch(x):
    return jax.lax.cond(x > 0, mark, jnp.sin, x)


def until_five(x, loop=jax.lax.while_loop):
    return loop(lambda c: c < 5, lambda c: mark(c) + 1, x)


def folded(x, mark=mark):
    with trace.fold():
        return mark(X[0])


@pytest.mark.parametrize(
    "transform",
    [capture, trace.grad, lambda f, *keys: patch(f, dict.fromkeys(keys, scale))],
    ids=["capture", "grad", "patch"],
)
class TestBadInput:
    def test_a_key_that_is_never_met(self, transform):
        def f(x):
            return branch(checkpoint(checkpoint(x, key=1), key="z", collection="c"))

        message = r"has the key 'z'\. The function met 'h', 1; 'z' in collection='c'"
        with pytest.raises(ValueError, match=message):
            transform(lambda x: jax.vmap(f)(x).sum(), 1, "z")(X)
        with pytest.raises(ValueError, match="met no checkpoint"):
            transform(jnp.sum, "z")(X)

    @pytest.mark.parametrize(
        ("f", "construct"),
        [
            (branch, "cond"),
            (lambda x: jax.vmap(jax.jit(branch))(x * X).sum(), "cond"),
            (
                lambda x: jax.vmap(lambda x: jarp.cond(x > 0, mark, mark, x))(X)[0],
                "cond",
            ),
            (until_five, "while_loop"),
            (lambda x: until_five(x, jarp.while_loop), "while_loop"),
            (lambda x: jax.vmap(until_five)(X).sum(), "while_loop"),
            (with_custom_jvp, "custom derivative"),
            (with_custom_vjp, "custom derivative"),
            (with_custom_root, "custom derivative"),
            (folded, "fold"),
            (lambda x: folded(x, jax.jit(mark)), "fold"),
        ],
    )
    def test_a_construct_that_cannot_be_counted(self, transform, f, construct):
        with pytest.raises(
            RuntimeError, match=f"'h'.*{construct}.* Move the checkpoint"
        ):
            transform(f, "h")(X[0])
        assert primitives(mark, X) == []

    @pytest.mark.parametrize(
        ("later", "message"),
        [
            (lambda: mark({"x": X[:2], "m": 1}), r"x: shape differs, \(3,\) vs \(2,\)"),
            (lambda: mark({"x": X.astype(int), "m": 1}), "x: dtype differs"),
            (lambda: mark({"x": X, "m": 2}), "m: metadata differs"),
            (lambda: jax.vmap(lambda _: mark({"x": X, "m": 1}) and 0)(X), "x: shape"),
        ],
    )
    def test_one_key_with_different_forms(self, transform, later, message):
        with pytest.raises(ValueError, match=f"checkpoint 'h' differ.*{message}"):
            transform(lambda: (mark({"x": X, "m": 1}), later()), "h")()

    def test_a_function_that_cannot_be_traced(self, transform):
        def positive(x):
            return mark(x) if x > 0 else x

        with pytest.raises(
            TypeError, match=r"(?s)function positive at.*trace\.collect"
        ):
            transform(positive, "h")(X[0])

    def test_no_function(self, transform):
        with pytest.raises(TypeError, match="takes a function first, got 'h'"):
            transform("h", "h")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda v, n: v | {"i": v["i"][None]}, r"i: shape differs, \(\) vs \(1,\)"),
        (lambda v, n: v["i"], "structure differs"),
        (lambda v, n: None, "structure differs"),
        (lambda v, n: v | {"m": "other"}, "m: metadata differs"),
        (lambda v, n: v | {"i": v["i"] * 1j}, "i is int32, which cannot hold"),
        (lambda v, n: v | {"i": 1.5}, "i is int32, which cannot hold"),
    ],
)
def test_an_edit_that_changes_the_form(edit, message):
    f = patch(lambda: mark({"i": jnp.array(1), "m": "m"}), {"h": edit})
    with (
        jax.numpy_dtype_promotion("standard"),
        pytest.raises((TypeError, ValueError), match=f"edit for 'h'.*{message}"),
    ):
        f()


def test_an_edit_that_needs_a_concrete_count():
    with pytest.raises(TypeError, match=r"(?s)edit for 'h'.*jnp\.where"):
        patch(mark, {"h": lambda h, n: [h][n]})(X)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"capture\(f, \*keys\)"):
        capture(mark, ["h"])
    with pytest.raises(TypeError, match="dict of edits"):
        patch(mark, scale)
    for edit in (X, lambda h: h):
        with pytest.raises(TypeError, match=r"edit for 'h' must be a function.*lambda"):
            patch(mark, edits={"h": edit})
    with pytest.raises(TypeError, match=r"floating-point scalar, got float32\[3\]"):
        trace.grad(mark)(X)


def test_an_error_in_an_edit_names_the_edit():
    def second_only(z, n):
        return z if n == 1 else -z

    patched = trace.patch(lambda x: trace.checkpoint(x, key="z"), {"z": second_only})
    with pytest.raises(jax.errors.JAXTypeError, match=r"second_only at .*argument n\b"):
        patched(jnp.ones(1))
