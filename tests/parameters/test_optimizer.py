"""`optimizer`, against the same optimiser on `parameters`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from numpyro.distributions import biject_to, constraints
from support import assert_same, counted, primitives

import jarp_eqx as jarp

# Other libraries use names that JAX has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

ADAMW = optax.adamw(0.05, weight_decay=0.1)


class Model(jarp.Module):
    decays: list[models.Decay]
    shares: jax.Array = jarp.array(transform=biject_to(constraints.simplex))
    k: jax.Array = jarp.array()
    copy: jax.Array = jarp.array()
    z: jax.Array = jarp.array(default=1 + 2j)
    table: jax.Array = jarp.array(trainable=False, default=[1 / 3, -0.0])
    count: jax.Array = jarp.array(default=7)


MODEL = Model(
    [models.Decay(2, 0.5, 1), models.Decay(2, 0.25)],
    [0.2, 0.3, 0.5],
    k=[0.0, 2.0, 3.0],
    copy=[0.0, 2.0, 3.0],
)
OPTIONS = {
    "exclude": ["k[1]", "copy[1]"],
    "bounds": {"k": ([-np.inf, 0, 0], None)},
    "scale": {("k", "z"): 3},
    "tie": {
        "*.1.amplitude": "decays.0.amplitude",
        "*.1.fraction": lambda m: m.decays[0].fraction / 2,
        "copy": "k",
    },
}


def loss(m):
    curves = sum(((d(jnp.arange(3.0)) - 0.3) ** 2).sum() for d in m.decays)
    rest = ((m.k - 1) * m.copy + m.table.sum()) @ m.shares + (
        m.z * (1 + 1j)
    ).real ** 2 / 9
    return curves + rest


def trained(
    model, optim, steps, loss=loss, grad=eqx.filter_grad, apply=eqx.apply_updates
):
    @eqx.filter_jit
    def step(model, state):
        arrays = eqx.filter(model, eqx.is_array)
        updates, state = optim.update(grad(loss)(model), state, arrays)
        return apply(model, updates), state

    state = optim.init(eqx.filter(model, eqx.is_array))
    for _ in range(steps):
        model, state = step(model, state)
    return model, state


def bits(x):
    return np.asarray(x).tobytes()


@pytest.mark.parametrize(
    ("inner", "grad", "apply"),
    [
        (ADAMW, eqx.filter_grad, eqx.apply_updates),
        (optax.sgd(0.01, 0.9), jarp.filter_grad, optax.apply_updates),
        (
            optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.1)),
            lambda f: jax.grad(f, allow_int=True),
            optax.apply_updates,
        ),
    ],
)
def test_it_takes_the_path_of_the_optimiser_on_parameters(inner, grad, apply):
    params, build = jarp.parameters(MODEL, **OPTIONS)
    expected, their_state = trained(params, inner, 30, lambda p: loss(build(p)))
    model, state = trained(
        MODEL, jarp.optimizer(inner, **OPTIONS), 30, loss, grad, apply
    )
    assert loss(model) < loss(MODEL) - 1
    assert_same(model, build(expected), rtol=1e-4)
    assert_same(state, their_state, rtol=1e-3)
    for fixed in (lambda m: m.table, lambda m: m.k[1], lambda m: m.decays[0].offset):
        assert bits(fixed(model)) == bits(fixed(MODEL))
    assert bits(model.copy) == bits(model.k)


@pytest.mark.parametrize(
    "inner",
    [
        optax.MultiSteps(ADAMW, 2),
        optax.apply_if_finite(ADAMW, 2),
        optax.contrib.schedule_free_adamw(0.05),
        optax.contrib.muon(0.05),
    ],
    ids=["MultiSteps", "apply_if_finite", "schedule_free", "muon"],
)
def test_wrappers_and_optimisers_that_read_the_values(inner):
    start = {"decay": models.Decay(2, 0.5, 1), "w": jnp.arange(4.0).reshape(2, 2)}
    cost = lambda m: (m["decay"](m["w"]) ** 2).sum()  # noqa: E731
    params, build = jarp.parameters(start)
    expected, _ = trained(params, inner, 6, lambda p: cost(build(p)))
    model, _ = trained(start, jarp.optimizer(inner), 6, cost)
    assert cost(model) < cost(start)
    assert_same(model, build(expected), rtol=1e-5)


@pytest.mark.parametrize(("option", "name"), [("select", "a"), ("exclude", "b")])
def test_rules_from_a_generator_hold_for_every_step(option, name):
    optim = jarp.optimizer(optax.sgd(1.0), **{option: (x for x in [name])})
    start = {"a": jnp.zeros(()), "b": jnp.zeros(())}
    model, _ = trained(start, optim, 2, lambda m: m["a"] + m["b"])
    assert model == {"a": -2, "b": 0}


def test_it_takes_a_whole_model_with_functions_and_keys_also_without_jit():
    model = {
        "net": eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)),
        "key": jax.random.key(1),
    }
    grads = eqx.filter_grad(lambda m: m["net"](jnp.ones(2))[0])(model)
    optim, weights = jarp.optimizer(ADAMW), eqx.filter(model, eqx.is_inexact_array)
    updates, _ = optim.update(grads, optim.init(model), model)
    assert_same(updates, ADAMW.update(grads, ADAMW.init(weights), weights)[0])


BOUNDS = [0, 0.1, -np.inf, 100, -1], [1, np.inf, -3, 104, 2]


@jax.jit
def pushed(x, steps):
    """Take these steps in the unconstrained values, whatever the slope there."""
    inner = optax.stateless(lambda grads, params: {"x.raw": steps})
    optim = jarp.optimizer(inner, bounds={"x": BOUNDS})
    updates, _ = optim.update({"x": x}, inner.init(None), {"x": x})
    return eqx.apply_updates({"x": x}, updates)["x"], updates["x"]


SIZES = st.floats(-40, 40, width=32) | st.floats(width=32, allow_nan=False)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@given(st.lists(SIZES, min_size=1, max_size=8))
def test_bounds_hold_after_any_step(dtype, sizes):
    x = jnp.array([0.3, 700, -9, 101, 0], dtype)
    lower, upper = np.array(BOUNDS).astype(x.dtype).astype(float)
    for size in sizes:
        fused, update = pushed(x, jnp.full(5, size))
        for result in (fused, x + update):
            assert result.dtype == dtype
            assert ((lower < np.float64(result)) & (np.float64(result) < upper)).all()
        x = fused


def test_a_value_on_or_outside_its_bound_gives_no_nan():
    lower, upper = np.float32(BOUNDS)
    for x in ([0, 0.1, -3, 100, 2], [-5, -5, 7, 0, 2.5]):
        for size in (-1.0, 0.0, 1.0):
            result, _ = pushed(jnp.array(x), jnp.full(5, size))
            assert ((lower <= result) & (result <= upper)).all()
    edge = eqx.tree_at(lambda m: m.shares, MODEL, jnp.array([1.0, 0, 0]))
    optim = jarp.optimizer(ADAMW, transform={"k": biject_to(constraints.positive)})
    state = optim.init(jarp.replace(MODEL, k=[1.0, 1, 1]))
    result = optim.update(eqx.filter_grad(loss)(edge), state, edge)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(result))


def test_the_next_step_starts_from_an_edited_model():
    optim = jarp.optimizer(optax.sgd(0.1))
    model, state = trained(models.Decay(), optim, 3, lambda d: d.amplitude)
    model = jarp.replace(model, amplitude=5.0, offset=2.0)
    updates, _ = optim.update(jax.grad(lambda d: d.amplitude)(model), state, model)
    expected = models.Decay(5 * np.exp(-0.5), 0.5, 2)
    assert_same(eqx.apply_updates(model, updates), expected, rtol=1e-6)


def test_a_tie_holds_from_the_first_update_on():
    model = {"a": jnp.array([1.0, 1e-3]), "b": jnp.array([-7.3, 5])}
    optim = jarp.optimizer(ADAMW, tie={"b": "a"})
    first, _ = trained(model, optim, 1, lambda m: m["b"] @ m["a"])
    assert_same(first["b"], first["a"], rtol=1e-6)


@pytest.mark.parametrize("inner", [optax.adam(0.02), ADAMW], ids=["adam", "adamw"])
def test_a_tied_copy_stays_equal_to_its_source_bit_for_bit(inner):
    """XLA may fuse the step into the addition for one of the two, but not the other."""
    weights = jax.random.normal(jax.random.key(0), (32, 16))
    model, _ = trained(
        {"a": weights, "b": weights},
        jarp.optimizer(inner, tie={"b": "a"}),
        20,
        lambda m: jnp.sin(m["a"] @ m["b"].T).sum(),
    )
    assert (model["a"] != weights).all()
    assert bits(model["b"]) == bits(model["a"])


@pytest.mark.parametrize("source", ["a", lambda m: m["a"]], ids=["path", "function"])
@pytest.mark.parametrize(("dtype", "far"), [("float32", -1e6), ("bfloat16", -9)])
def test_a_tied_value_that_starts_outside_its_bounds_is_brought_in(source, dtype, far):
    model = {"a": jnp.full(2, 1e-3, dtype), "b": jnp.full(2, far, dtype)}
    optim = jarp.optimizer(optax.sgd(0.1), tie={"b": source}, bounds={"*": (0, None)})
    first, _ = trained(model, optim, 1, lambda m: m["a"].sum())
    assert (first["b"] > 0).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("rate", [0.0, 1e-3])
@pytest.mark.parametrize(
    ("constraint", "edited"),
    [(constraints.simplex, [2.0, 3, 5]), (constraints.positive, [-5.0, 1, 1])],
    ids=["simplex", "positive"],
)
def test_a_value_edited_out_of_its_range_is_brought_in(wrap, rate, constraint, edited):
    optim = jarp.optimizer(optax.sgd(rate), transform={"x": biject_to(constraint)})
    state, model = (
        optim.init({"x": jnp.array([0.2, 0.3, 0.5])}),
        {"x": jnp.array(edited)},
    )
    updates, _ = wrap(optim.update)({"x": jnp.arange(3.0)}, state, model)
    assert constraint(model["x"] + updates["x"]).all()


@pytest.mark.parametrize("rate", [0.0, 0.1, 30.0])
def test_the_derivative_of_a_step_is_that_on_parameters(rate):
    start, cost = [models.Decay()] * 2, lambda m: m[0].fraction * m[1].amplitude / 9
    tie = {"1.amplitude": lambda m: 2 * m[0].fraction}
    params, build = jarp.parameters(start, tie=tie)

    def on_the_model(rate):
        optim = jarp.optimizer(optax.sgd(rate), tie=tie)
        return cost(trained(build(params), optim, 2, cost)[0])

    def on_params(rate):
        best, _ = trained(params, optax.sgd(rate), 2, lambda p: cost(build(p)))
        return cost(build(best))

    expected = jax.grad(on_params)(rate)
    assert expected < 0
    assert jax.grad(on_the_model)(rate) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_the_state_of_an_ensemble_does_not_broadcast_one_model(wrap):
    model, optim = models.Decay(), jarp.optimizer(ADAMW)
    state = optim.init(jarp.tree.stack([model] * 2))
    with pytest.raises(ValueError, match=r"amplitude\.raw has the shape \(2,\)"):
        wrap(optim.update)(model, state, model)


@pytest.mark.parametrize("source", ["c", lambda m: m["c"]], ids=["path", "function"])
def test_update_refuses_ties_in_a_wrong_order_too(source):
    model, inner = dict.fromkeys("abc", jnp.ones(())), optax.sgd(0.1)
    optim = jarp.optimizer(inner, tie={"b": source, "c": "a"})
    with pytest.raises(ValueError, match="c is not filled in yet"):
        optim.update(model, inner.init(model), model)


def test_groups_and_masks_go_by_path_and_a_still_group_keeps_its_bits():
    groups = {"still": optax.set_to_zero(), "rest": ADAMW}
    labels = lambda p: jarp.tree.label(p, {"**": "rest", ("shares", "decays"): "still"})  # noqa: E731
    model, state = trained(MODEL, jarp.optimizer(optax.partition(groups, labels)), 5)
    assert_same((model.shares, model.decays), (MODEL.shares, MODEL.decays))
    assert (model.k != MODEL.k).all()
    assert sum(x.size for x in jax.tree.leaves(state)) == 1 + 2 * (3 + 3 + 1)


def test_an_ensemble_with_donation_and_one_trace():
    members = [models.Decay(a, 0.5, offset=a) for a in (1.0, 2.0, 3.0)]
    optim, cost = jarp.optimizer(ADAMW), lambda d: d(1.0) ** 2

    @counted
    def step(model, state):
        updates, state = optim.update(jax.grad(cost)(model), state, model)
        return eqx.apply_updates(model, updates), state

    run = jax.jit(jax.vmap(step), donate_argnums=(0, 1))
    batch = jarp.tree.stack(members)
    state = jax.vmap(optim.init)(batch)
    for _ in range(5):
        batch, state = run(batch, state)
    alone = [trained(member, optim, 5, cost)[0] for member in members]
    assert_same(batch, jarp.tree.stack(alone), rtol=1e-6)
    assert len(step.calls) == 1


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_are_kept(axis_type):
    mesh = jax.make_mesh((8,), ("i",), (axis_type,), devices=jax.devices("cpu"))
    columns = NamedSharding(mesh, jax.P(None, "i"))
    plain = dict.fromkeys(["w", "bounded", "fixed", "tied", "part"], jnp.ones((2, 8)))
    options = {"exclude": ["fixed", "part[0,3]"], "tie": {"tied": "bounded"}}
    optim = jarp.optimizer(ADAMW, bounds={"bounded": (0, 2)}, **options)
    cost = lambda m: sum((x**2).sum() for x in m.values())  # noqa: E731
    expected, _ = trained(plain, optim, 2, cost)
    with jax.set_mesh(mesh):
        model, _ = trained(jax.device_put(plain, columns), optim, 2, cost)
    assert_same(model, expected, rtol=1e-6)
    assert all(x.sharding.is_equivalent_to(columns, 2) for x in model.values())


@pytest.mark.parametrize(
    "wrap",
    [lambda f: f, jax.jit, lambda f: lambda m: jax.vmap(f)(jarp.tree.stack([m]))],
)
@pytest.mark.parametrize("inner", [ADAMW, optax.sgd(0.1)])
def test_init_refuses_a_bad_start(wrap, inner):
    with pytest.raises(
        (ValueError, RuntimeError), match=r"amplitude is .*not strictly"
    ):
        wrap(jarp.optimizer(inner).init)(models.Decay(0.0))


def test_only_a_tie_that_needs_checking_adds_a_host_callback():
    def has_callback(tie):
        optim = jarp.optimizer(ADAMW, **OPTIONS | {"tie": tie})
        names = primitives(optim.update, MODEL, optim.init(MODEL), MODEL)
        return any("callback" in name for name in names)

    assert has_callback(OPTIONS["tie"])
    assert not has_callback(OPTIONS["tie"] | {"*.1.fraction": None})


def test_extra_arguments_and_hyperparameters_reach_the_inner_optimiser():
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    inner = optax.chain(optax.inject_hyperparams(optax.sgd)(1.0), plateau)
    optim, model = jarp.optimizer(inner), {"w": jnp.ones(())}
    state = optim.init(model)
    state[0].hyperparams["learning_rate"] = jnp.float32(4)
    for expected in (-4, -2, -1):
        updates, state = optim.update(model, state, model, value=1.0)
        assert updates["w"] == expected


def test_mistakes():
    model, optim = models.Decay(), jarp.optimizer(ADAMW, select=["**", "offset"])
    state = optim.init(model)
    with pytest.raises(
        ValueError, match=r"needs the model.*update\(grads, state, model"
    ):
        optim.update(model, state)
    with pytest.raises(ValueError, match="offset is trained, but has no gradient"):
        optim.update(jarp.filter_grad(lambda d: d(1.0))(model), state, model)
    with pytest.raises(ValueError, match=r"gradient of amplitude has the shape \(2,\)"):
        optim.update(jarp.tree.stack([model] * 2), state, model)
    with pytest.raises(ValueError, match=r"value_fn=.*jarp\.parameters"):
        optim.update(model, state, model, value_fn=lambda d: d(1.0))
    with pytest.raises(ValueError, match=r"line search.*jarp\.parameters"):
        jarp.optimizer(optax.lbfgs()).init(model)
    with pytest.raises(ValueError, match=r"lookahead.*jarp\.parameters"):
        jarp.optimizer(optax.lookahead(ADAMW, 2, 0.5)).init(model)
    with pytest.raises(ValueError, match=r"(?s)'rtae'.*jarp\.optimizer gives"):
        jarp.optimizer(ADAMW, exclude="rtae").init(model)
    with pytest.raises(ValueError, match="call init again"):
        jarp.optimizer(ADAMW).update(model, state, model)
    scaled = {"a": jnp.ones(()), "b": jnp.ones(()), "factor": 2.0}
    tied = jarp.optimizer(ADAMW, tie={"b": lambda m: m["a"] * m["factor"]})
    with pytest.raises(TypeError, match="give init and update the whole model"):
        tied.init(eqx.filter(scaled, eqx.is_array))
    with pytest.raises(TypeError, match=r"such as optax\.adam\(1e-3\); got a function"):
        jarp.optimizer(optax.adam)
    with pytest.raises(ValueError, match="Give masks and labels as functions"):
        jarp.optimizer(optax.adamw(0.1, mask=jarp.tree.mask(MODEL))).init(MODEL)
    counts = {"a": jnp.array(1), "b": jnp.array(1), "w": jnp.ones(())}
    with pytest.raises(ValueError, match="b is tied, but no update"):
        jarp.optimizer(ADAMW, tie={"b": "a"}).init(counts)
