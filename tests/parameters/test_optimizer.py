"""`optimizer`, against plain optax, and against the optimiser on `parameters`."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import numpy as np
import optax
import optimistix as optx
import paramax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jaxtyping import Int
from numpyro.distributions import biject_to, constraints
from support import ROOT, assert_same, counted, primitives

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
    count: Int[jax.Array, ""] = jarp.array(default=7)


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
    ours = jarp.state_dict(state, exclude="__static__")
    for key, theirs in jarp.state_dict(their_state, exclude="__static__").items():
        own = ours.pop(key.removesuffix(".raw"))
        if key.endswith(".k.raw"):
            assert own[1] == 0
            own = own[::2]
        assert_same(own, theirs, rtol=1e-3)
    assert not ours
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
    inner = optax.stateless(lambda grads, params: {"x": steps})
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
    with pytest.raises(ValueError, match=r"amplitude has the shape \(2,\)"):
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
    with pytest.raises(ValueError, match=r"amplitude has the shape \(2,\).*map both"):
        optim.update(jarp.tree.stack([model] * 2), state, model)
    with pytest.raises(ValueError, match=r"gradient of fraction has the shape \(2,\)"):
        optim.update(
            eqx.tree_at(lambda d: d.fraction, model, jnp.ones(2)), state, model
        )
    sophia = jarp.optimizer(optax.contrib.sophia(0.1))
    with pytest.raises(ValueError, match=r"obj_fn=.*jarp\.parameters"):
        sophia.update(model, sophia.init(model), model, obj_fn=lambda d: d(1.0))
    with pytest.raises(ValueError, match=r"line search.*jarp\.parameters"):
        jarp.optimizer(optax.lbfgs()).init(model)
    with pytest.raises(ValueError, match=r"lookahead.*jarp\.parameters"):
        jarp.optimizer(optax.lookahead(ADAMW, 2, 0.5)).init(model)
    with pytest.raises(ValueError, match=r"optimizer\(exclude=\).*'rtae'"):
        jarp.optimizer(ADAMW, exclude="rtae").init(model)
    with pytest.raises(TypeError, match="call init again"):
        optim.update(model, jarp.optimizer(ADAMW).init(model), model)
    scaled = {"a": jnp.ones(()), "b": jnp.ones(()), "factor": 2.0}
    tied = jarp.optimizer(ADAMW, tie={"b": lambda m: m["a"] * m["factor"]})
    with pytest.raises(TypeError, match="give init and update the whole model"):
        tied.init(eqx.filter(scaled, eqx.is_array))
    with pytest.raises(TypeError, match=r"such as optax\.adam\(1e-3\); got a function"):
        jarp.optimizer(optax.adam)
    with pytest.raises(TypeError, match="a tree of the model's form"):
        jarp.optimizer(optax.adamw(0.1, mask=dict.fromkeys)).init(MODEL)
    with pytest.raises(ValueError, match="Keep the outer one"):
        jarp.optimizer(jarp.optimizer(ADAMW)).init(model)
    counts = {"a": jnp.array(1), "b": jnp.array(1), "w": jnp.ones(())}
    with pytest.raises(ValueError, match="b is tied, but no update"):
        jarp.optimizer(ADAMW, tie={"b": "a"}).init(counts)


POSITIVE, SIMPLEX = biject_to(constraints.positive), biject_to(constraints.simplex)


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": {"typo": (0, 1)}},
        {"scale": {"typo": 2}},
        {"transform": {"typo": POSITIVE}},
        {"transform": {"a": POSITIVE}, "bounds": {"a": (0, 1)}},
        {"transform": {"a": POSITIVE}, "exclude": "a[0]"},
        {"transform": {"a": POSITIVE, "b": SIMPLEX}, "tie": {"b": "a"}},
        {"tie": {"a": "typo"}},
        {"tie": {"a": "a"}},
        {"tie": {"a": 1.0}},
        {"tie": {"a": "c"}},
        {"tie": {"a": lambda m: {"x": m["b"]}}},
        {"tie": {"a": lambda m: 1j * m["b"]}},
        {"tie": {"a": lambda m: m["a"]}},
    ],
)
def test_an_error_about_an_option_names_the_function_that_was_called(options):
    model = {"a": jnp.full(2, 0.5), "b": jnp.full(2, 0.5), "c": jnp.ones(3)}
    with pytest.raises((TypeError, ValueError), match=r"^optimizer[(:]"):
        jarp.optimizer(ADAMW, **options).init(model)
    with pytest.raises((TypeError, ValueError), match=r"^parameters[(:]"):
        jarp.parameters(model, **options)
    with pytest.raises((TypeError, ValueError), match=r"^fit[(:]"):
        jarp.fit(model, residuals=lambda m: m["c"], **options)


class Net(eqx.Module):
    """Its fields are not in the order of their names, and it has no marker."""

    q: eqx.nn.Linear
    k: eqx.nn.Linear
    norm: eqx.nn.LayerNorm
    activation: object = jnp.tanh

    def __call__(self, x):
        return self.norm(self.activation(self.q(x))) @ self.k(x)


KEYS = jax.random.split(jax.random.key(0))
NET = Net(*(eqx.nn.Linear(3, 3, key=key) for key in KEYS), eqx.nn.LayerNorm(3))
WEIGHTS, FUNCTIONS = eqx.partition(NET, eqx.is_array)


def net_loss(net):
    return (eqx.combine(net, FUNCTIONS)(jnp.arange(3.0)) - 1) ** 2


def squares(tree):
    return sum((x**2).sum() for x in map(jnp.asarray, jax.tree.leaves(tree)))


def assert_as_inner(inner, model=WEIGHTS, grads=WEIGHTS, **extra):
    """The same first state, and the same program for a step: so every bit agrees."""
    ours = jarp.optimizer(inner)
    state = inner.init(model)
    assert_same(ours.init(model), state)
    (program, shapes), (expected, their_shapes) = (
        jax.make_jaxpr(functools.partial(x.update, **extra), return_shape=True)(
            grads, state, model
        )
        for x in (ours, inner)
    )
    assert jax.tree.structure(shapes) == jax.tree.structure(their_shapes)
    assert str(program) == str(expected)
    assert_same(program.consts, expected.consts)


@pytest.mark.parametrize(
    "name",
    """adabelief adadelta adafactor adagrad adam adamax adamw adan amsgrad fromage lamb
    lars lion nadam novograd optimistic_adam_v2 radam rmsprop rprop sgd sign_sgd sm3
    yogi ademamix dadapt_adamw dog muon prodigy schedule_free_adamw""".split(),  # noqa: SIM905
)
def test_with_nothing_declared_it_is_the_inner_optimiser(name):
    assert_as_inner((getattr(optax, name, None) or getattr(optax.contrib, name))(0.1))


@pytest.mark.parametrize(
    "inner",
    [
        optax.MultiSteps(ADAMW, 2),
        optax.apply_if_finite(ADAMW, 2),
        optax.inject_hyperparams(optax.adam)(0.1),
        optax.flatten(ADAMW),
        optax.chain(optax.add_noise(0.1, 0.5, key=0), optax.ema(0.9)),
        optax.contrib.mechanize(ADAMW),
        optax.contrib.sam(ADAMW, optax.sgd(0.1)),
    ],
)
def test_with_nothing_declared_it_is_the_inner_wrapper(inner):
    assert_as_inner(inner)


def test_with_nothing_declared_nothing_is_refused():
    assert_as_inner(optax.lbfgs(), value=1.0, grad=WEIGHTS, value_fn=net_loss)
    pair = optax.LookaheadParams.init_synced(WEIGHTS)
    assert_as_inner(optax.lookahead(ADAMW, 2, 0.5), pair)
    assert_as_inner(DPSGD, grads=jarp.tree.stack([WEIGHTS] * 2))
    for model in ({"a": 1.0}, jnp.ones(2), {}, models.Plain()):
        assert_as_inner(ADAMW, model, model)
    norm, _ = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    norm = eqx.filter(norm, eqx.is_array)
    assert_as_inner(optax.lbfgs(), norm, norm, value=1.0, grad=norm, value_fn=squares)
    adam, state = optax.adam(0.1), optax.adam(0.1).init(WEIGHTS)
    assert_same(
        jarp.optimizer(adam).update(WEIGHTS, state), adam.update(WEIGHTS, state)
    )


def is_norm(node):
    return isinstance(node, eqx.nn.LayerNorm)


def everywhere(tree):
    return jax.tree.map(lambda _: True, tree)


# Each leaves out `norm.weight`, and takes `q.weight`.
MASKS = {
    "class": lambda p: jax.tree.map(lambda x: not is_norm(x), p, is_leaf=is_norm),
    "ndim": lambda p: jax.tree.map(lambda x: x.ndim > 1, p),
    "key path": lambda p: jax.tree.map_with_path(lambda k, _: k[0].name != "norm", p),
    "prefix": lambda _: Net(True, True, False, None),
    "tree_at": lambda p: eqx.tree_at(lambda m: m.norm.weight, everywhere(p), False),
    "jarp": lambda p: jarp.tree.mask(p, exclude=eqx.nn.LayerNorm),
}


def decayed_by(mask):
    return optax.adamw(0.05, weight_decay=1.0, mask=mask)


def frozen_by(mask):
    groups = {"train": ADAMW, "freeze": optax.set_to_zero()}
    label = lambda flag: "train" if flag else "freeze"  # noqa: E731
    return optax.partition(groups, lambda p: jax.tree.map(label, mask(p)))


@pytest.mark.parametrize("use", [decayed_by, frozen_by])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_masks_and_labels_keep_their_meaning(use, mask):
    inner = use(mask)
    assert_as_inner(inner)
    optim = jarp.optimizer(inner, exclude=["k.bias", "q.weight[0]"])
    grads = jax.tree.map(jnp.zeros_like, WEIGHTS)
    updates, _ = optim.update(grads, optim.init(NET), NET)
    expected, _ = inner.update(grads, inner.init(WEIGHTS), WEIGHTS)
    assert updates.q.weight[1:].all()
    for still in (updates.norm.weight, updates.k.bias, updates.q.weight[0]):
        assert not still.any()
    assert_same(updates.q.weight[1:], expected.q.weight[1:])
    assert_same((updates.k.weight, updates.norm), (expected.k.weight, expected.norm))


@pytest.mark.parametrize("extra", [eqx.nn.Dropout(), {"rate": 0.5}, "name"])
def test_a_whole_model_may_hold_what_optax_cannot_take(extra):
    model, inner = [WEIGHTS, extra], decayed_by(jarp.tree.mask)
    weights, optim = eqx.filter(model, eqx.is_array), jarp.optimizer(inner)
    state = optim.init(weights)
    expected = inner.update(weights, state, weights)
    assert_same(optim.update(weights, state, model), expected)
    if extra != {"rate": 0.5}:  # optax trains a float, in a tree with nothing else
        assert_same(optim.init(model), state)


@pytest.mark.parametrize("use", [decayed_by, frozen_by])
@pytest.mark.parametrize("extra", [jnp.arange(2), KEYS], ids=["integers", "keys"])
def test_a_mask_passes_over_an_array_that_has_no_gradient(use, extra):
    inner, cost = use(jarp.tree.mask), lambda m: net_loss(m[0])
    ours, _ = trained([NET, extra], jarp.optimizer(inner), 2, cost)
    assert_same(ours, [*trained([NET], inner, 2, cost)[0], extra])


def test_an_integer_array_has_no_state_and_stays():
    model, optim = {"w": jnp.ones(2), "n": jnp.arange(2)}, jarp.optimizer(ADAMW)
    grad = functools.partial(jax.grad, allow_int=True)
    ours, state = trained(model, optim, 2, squares, grad, optax.apply_updates)
    expected, their_state = trained(model | {"n": None}, ADAMW, 2, squares)
    assert_same((ours, state), (expected | {"n": model["n"]}, their_state))


@pytest.mark.parametrize("allow_int", [False, True])
def test_labels_may_name_an_integer_array_as_in_plain_optax(allow_int):
    model = {"w": jnp.ones(2), "n": jnp.arange(2)}
    labels = lambda p: jarp.tree.label(p, {"**": "train", "n": "freeze"})  # noqa: E731
    inner = optax.partition({"train": ADAMW, "freeze": optax.set_to_zero()}, labels)
    grads = jax.grad(squares, allow_int=True)(model)
    expected, their_state = inner.update(grads, inner.init(model), model)
    optim = jarp.optimizer(inner)
    grads = grads if allow_int else grads | {"n": None}
    updates, state = optim.update(grads, optim.init(model), model)
    assert_same(updates["w"], expected["w"])
    assert_same(jax.tree.leaves(state), jax.tree.leaves(their_state))


@pytest.mark.parametrize("extra", [jnp.arange(2), KEYS], ids=["integers", "keys"])
def test_an_array_that_cannot_be_trained_does_not_change_the_steps(extra):
    # Given such an array, DoG's `init` raises, or rounds its first step size to zero.
    inner, model = optax.contrib.dog(1.0), {"w": jnp.ones(2)}
    cost = lambda m: squares(m["w"])  # noqa: E731
    ours, _ = trained(model | {"n": extra}, jarp.optimizer(inner), 3, cost)
    assert_same(ours["w"], trained(model, inner, 3, cost)[0]["w"])
    assert (ours["w"] < 1).all()


def test_with_nothing_declared_it_may_hold_another_that_has_options():
    assert_as_inner(jarp.optimizer(ADAMW, exclude="k", bounds={"norm": (-1, 2)}))


def test_a_python_float_without_a_gradient_must_be_filtered_out_for_init():
    model, optim = {"w": jnp.ones(2), "rate": 0.5}, jarp.optimizer(ADAMW)
    with pytest.raises(ValueError, match=r"give init eqx\.filter"):
        optim.update(model | {"rate": None}, optim.init(model), model)


def test_what_the_inner_optimiser_sees():
    seen = []
    spy = optax.stateless(lambda grads, values: seen.extend([grads, values]) or grads)
    options = OPTIONS | {"exclude": [*OPTIONS["exclude"], "decays.1.fraction"]}
    optim = jarp.optimizer(spy, **options | {"tie": {"copy": "k"}})
    optim.update(jax.tree.map(jnp.ones_like, MODEL), optim.init(MODEL), MODEL)
    grads, values = seen
    assert jax.tree.structure(grads) == jax.tree.structure(values)
    assert values.table is values.count is values.copy is None
    assert values.decays[0].offset is values.decays[1].fraction is None
    assert values.decays[0].amplitude == pytest.approx(np.log(2))
    assert values.z == pytest.approx((1 + 2j) / 3)
    assert_same(values.shares, biject_to(constraints.simplex).inv(MODEL.shares))
    assert_same(values.k[::2], jnp.array([0, np.log(3)]), rtol=1e-6)
    assert_same(grads.k, jnp.array([6.0, 0, 6]), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_gradients_that_are_wider_than_the_model_keep_their_digits(dtype):
    model = dict.fromkeys(["free", "scaled", "fixed", "a", "b"], jnp.ones(2, dtype))
    grads = dict.fromkeys(model, jnp.array([1e-9, 1.001], "float32"))
    options = {"exclude": "fixed", "scale": {"scaled": 2}, "tie": {"b": "a"}}
    optim = jarp.optimizer(optax.trace(0.9), **options)
    updates, state = optim.update(grads, optim.init(model), model)
    assert_same(state.trace["free"], grads["free"])
    assert_same(state.trace["scaled"], 2 * grads["scaled"])
    assert {x.dtype.name for x in updates.values()} == {dtype}


def test_a_gradient_moves_no_fixed_field_that_was_filtered_out_of_the_model():
    model, optim = models.Plain(), jarp.optimizer(optax.sgd(1.0))
    tree = {"free": model, "state": paramax.non_trainable(jnp.ones(()))}
    weights = eqx.filter(tree, jarp.tree.mask(tree))
    updates, _ = optim.update(tree, optim.init(weights), weights)
    assert jax.tree.leaves(updates) == [-1]


def test_a_mask_covers_a_fixed_field_that_select_names():
    decay = optax.add_decayed_weights(1.0, lambda p: jarp.tree.mask(p, "*"))
    optim, model = jarp.optimizer(decay, select="offset"), models.Decay(offset=3)
    grads = jax.tree.map(jnp.zeros_like, model)
    assert optim.update(grads, optim.init(model), model)[0].offset == 3
    assert not jarp.tree.mask(model).offset


def test_masks_and_labels_may_name_what_is_not_trained():
    matrices = lambda p: jarp.tree.mask(p, ["**.weight", lambda x: x.ndim > 1])  # noqa: E731
    groups = {"slow": decayed_by(matrices), "fast": optax.sgd(1.0)}
    labels = lambda p: jarp.tree.label(p, {"**": "slow", "q": "fast"})  # noqa: E731
    optim = jarp.optimizer(optax.partition(groups, labels), select="k.bias")
    expected = jarp.optimizer(optax.adam(0.05), select="k.bias")
    assert trained(NET, optim, 2, net_loss)[0] == trained(NET, expected, 2, net_loss)[0]


@pytest.mark.parametrize("rule", ["**.raw", "decay.*.raw", {"decay": "*.raw"}])
def test_a_pattern_names_the_unconstrained_values_as_it_does_in_params(rule):
    decay = optax.add_decayed_weights(1.0, lambda p: jarp.tree.mask(p, exclude=rule))
    optim, model = jarp.optimizer(decay), {"decay": models.Decay(2, 0.25), "w": MODEL.k}
    zeros = jax.tree.map(jnp.zeros_like, model)
    assert_same(
        optim.update(zeros, optim.init(model), model)[0], zeros | {"w": MODEL.k}
    )


def test_init_takes_the_shapes_of_a_model():
    optim = jarp.optimizer(ADAMW, **OPTIONS)
    assert_same(optim.init(jax.eval_shape(lambda: MODEL)), optim.init(MODEL))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_whole_number_in_an_array_field_is_no_frozen_start(wrap):
    model = [models.Plain(5), jnp.ones(())]
    with pytest.raises(TypeError, match=r"optimizer: 0\.x is int32.*5\.0.*exclude="):
        wrap(jarp.optimizer(ADAMW).init)(model)
    meant = jarp.optimizer(ADAMW, exclude="0.x")
    after, _ = trained(model, meant, 1, lambda m: m[0].x * m[1])
    assert_same(after[0], model[0])
    assert after[1] < 1


def test_muon_gets_a_matrix_that_is_partly_fixed():
    inner, grads = (
        optax.contrib.muon(0.1, weight_decay=0.5),
        jax.grad(net_loss)(WEIGHTS),
    )
    optim = jarp.optimizer(inner, exclude="k.weight[0]")
    updates, _ = optim.update(grads, optim.init(NET), NET)
    grads = eqx.tree_at(
        lambda m: m.k.weight, grads, replace_fn=lambda g: g.at[0].set(0)
    )
    expected, _ = inner.update(grads, inner.init(WEIGHTS), WEIGHTS)
    assert_same(updates.k.weight, expected.k.weight.at[0].set(0))


def test_layers_of_a_stack_are_frozen_by_a_mask_of_one_flag_each():
    model = {"blocks": jarp.tree.stack([NET] * 3), "head": jnp.ones(3)}
    optim = jarp.optimizer(ADAMW, exclude="blocks.**[:2]")
    cost = lambda m: squares(eqx.filter(m, eqx.is_array))  # noqa: E731
    ours, state = trained(model, optim, 3, cost)
    plain, _ = trained(model, ADAMW, 3, cost)
    expected = [NET, NET, jarp.tree.take(plain["blocks"], 2)]
    assert_same(ours, plain | {"blocks": jarp.tree.stack(expected)}, rtol=1e-6)
    assert_same(jarp.tree.take(ours["blocks"], 1), NET)
    weights = eqx.filter(model, eqx.is_array)
    program = jax.make_jaxpr(optim.update)(weights, state, weights)
    assert {x.size for x in program.consts} <= {3}
    assert not {"gather", "scatter"} & {
        *primitives(optim.update, weights, state, weights)
    }


@pytest.mark.parametrize("bounds", [None, (0, None), ([[0, 1], [-1, 2]], 9)])
def test_what_a_fixed_entry_holds_or_gets_reaches_no_other(bounds):
    model = {"x": jnp.array([[np.nan, 3], [4, -np.inf]])}
    inner = optax.chain(optax.clip_by_global_norm(0.1), ADAMW)
    options = {"exclude": ["x[0,0]", "x[1,1]"], "bounds": bounds and {"x": bounds}}
    params, build = jarp.parameters(model, **options)
    expected, _ = trained(params, inner, 3, lambda p: squares(build(p)))
    ours, _ = trained(model, jarp.optimizer(inner, **options), 3, squares)
    assert_same(ours, build(expected), rtol=1e-6)
    assert ours["x"][0, 1] < 3


@pytest.mark.parametrize(
    ("options", "start", "edge"),
    [
        ({"bounds": {"**": (0, 1)}}, 0.5, 1),
        ({"bounds": {"**": (1, None)}}, 2.0, 1),
        ({"bounds": {"**": (-101, -100)}}, -100.5, -101),
        ({"transform": {"**": biject_to(constraints.interval(-1, 1))}}, 0.5, 1),
        ({"transform": {"**": biject_to(constraints.less_than(1))}}, 0.5, 1),
    ],
)
def test_adam_brings_a_value_back_from_next_to_its_bound(options, start, edge):
    optim = jarp.optimizer(optax.adam(1e-3), **options)
    gaps = np.sign(start - edge) * abs(edge) * np.array([3e-7, 1e-6, 2e-5])

    def step(carry, _):
        x, state = carry
        updates, state = optim.update(x - start, state, x)
        return (x + updates, state), x

    carry = jnp.float32(edge + gaps), optim.init(jnp.full(3, start))
    (x, _), history = jax.lax.scan(step, carry, length=20_000)
    assert (jnp.diff(jnp.abs(history[:2000] - edge), axis=0) > 0).all()
    np.testing.assert_allclose(x, start, rtol=1e-3)


def test_a_step_below_the_precision_of_the_dtype_is_not_enlarged():
    optim = jarp.optimizer(optax.adam(1e-3), bounds={"**": (0, 1)})
    x = jnp.array([0.25, 0.75, 0.99], "bfloat16")
    assert_same(trained(x, optim, 3, jnp.sum)[0], x)


@pytest.mark.parametrize("options", [{}, {"exclude": "k.bias"}])
def test_a_state_of_plain_optax_resumes_from_the_leaves_of_equinox(tmp_path, options):
    inner, optim = optax.adam(0.1), jarp.optimizer(optax.adam(0.1), **options)
    weights = eqx.filter(NET, jarp.tree.mask(NET, **options))
    _, state = inner.update(weights, inner.init(weights))
    eqx.tree_serialise_leaves(tmp_path / "state.eqx", state)
    loaded = eqx.tree_deserialise_leaves(tmp_path / "state.eqx", optim.init(NET))
    assert_same(optim.update(weights, loaded, NET)[1], inner.update(weights, state)[1])


def test_optimistix_takes_it():
    cost = lambda d, _: (d.amplitude - 2) ** 2 + (d.fraction - d.offset) ** 2  # noqa: E731
    solver = optx.OptaxMinimiser(jarp.optimizer(optax.adam(0.05)), 1e-6, 1e-6)
    best = optx.minimise(cost, solver, models.Decay(offset=0.25), max_steps=2000).value
    assert_same(best, models.Decay(2, 0.25, 0.25), rtol=1e-3)
    assert best.offset == 0.25


def test_a_schedule_free_state_gives_the_model_to_evaluate():
    inner = optax.contrib.schedule_free_adamw(0.1)
    ours, theirs = (
        optax.contrib.schedule_free_eval_params(state, model)
        for optim in (jarp.optimizer(inner), inner)
        for model, state in [trained(WEIGHTS, optim, 3, net_loss)]
    )
    assert_same(ours, theirs)


def test_the_manual_evaluates_a_schedule_free_run_with_bounds():
    text = (ROOT / "docs" / "training.md").read_text()
    names = {"jarp": jarp, "optax": optax, "eqx": eqx}
    exec(re.search(r"def for_evaluation.*?\n\n\n", text, re.DOTALL)[0], names)
    inner, start = optax.contrib.schedule_free_adamw(0.1), models.Decay(offset=1)
    ours = names["for_evaluation"](*trained(start, jarp.optimizer(inner), 5, squares))
    params, build = jarp.parameters(start)
    params, state = trained(params, inner, 5, lambda p: squares(build(p)))
    average = optax.contrib.schedule_free_eval_params(state, params)
    assert_same(ours, build(average), rtol=1e-5)


@pytest.mark.parametrize("wrapper", [optax.MultiSteps, optax.apply_if_finite])
def test_a_wrapper_on_the_outside_works_or_says_where_it_goes(wrapper):
    model, cost = models.Decay(offset=1), lambda d: d(1.0)
    outside = wrapper(jarp.optimizer(ADAMW), 2)
    with pytest.raises(ValueError, match="put it inside"):
        trained(model, outside, 1, cost, jarp.filter_grad)
    inside = jarp.optimizer(wrapper(ADAMW, 2))
    expected, _ = trained(model, inside, 4, cost, jarp.filter_grad)
    assert_same(trained(model, outside, 4, cost)[0], expected, rtol=1e-6)


class MultiSteps:
    """A user's own wrapper, which only has the name of optax's."""

    optim = jarp.optimizer(optax.sgd(1.0))

    def update(self, updates, model):
        return self.optim.update(updates, self.optim.init(model), model)[0]


def test_only_the_wrappers_of_optax_are_refused():
    model = models.Decay(offset=1)
    updates = MultiSteps().update(jarp.filter_grad(lambda d: d(1.0))(model), model)
    assert updates.amplitude < 0 == updates.offset


DPSGD = optax.contrib.dpsgd(0.1, l2_norm_clip=0.5, noise_multiplier=1.0, key=0)


def test_dpsgd_clips_each_example_in_the_unconstrained_values():
    model, times = models.Decay(2, 0.25, 1), jnp.arange(4.0)
    each = lambda f, x: jax.vmap(jax.grad(f), (None, 0))(x, times)  # noqa: E731
    params, build = jarp.parameters(model)
    grads = each(lambda p, t: build(p)(t) ** 2, params)
    steps, _ = DPSGD.update(grads, DPSGD.init(params))
    optim = jarp.optimizer(DPSGD)
    updates, _ = optim.update(
        each(lambda m, t: m(t) ** 2, model), optim.init(model), model
    )
    expected = build(optax.apply_updates(params, steps))
    assert_same(eqx.apply_updates(model, updates), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "tie",
    [
        {"z": lambda m: jnp.exp(1j * m["x"])},
        {"x": lambda m: jnp.angle(m["z"])},
        {"x": lambda m: m["z"].imag, "w": lambda m: 1j * m["z"]},
    ],
)
def test_complex_and_real_values_that_are_tied_all_descend(tie):
    def cost(m):
        return jnp.abs(m["z"] - 1j) ** 2 + jnp.abs(m["w"] + 2j) ** 2 + m["x"] ** 2 / 9

    def conjugated(f):
        return lambda x: optax.tree.conj(jax.grad(f)(x))

    start = {"x": jnp.float32(0.5), "z": jnp.complex64(1 + 1j), "w": jnp.complex64(1)}
    params, build = jarp.parameters(start, tie=tie)
    sgd = optax.sgd(0.05)
    expected, _ = trained(params, sgd, 5, lambda p: cost(build(p)), conjugated)
    model, _ = trained(build(params), jarp.optimizer(sgd, tie=tie), 5, cost, conjugated)
    assert cost(model) < cost(build(params))
    assert_same(model, build(expected), rtol=1e-5)


def test_an_inner_optimiser_must_give_an_update_for_each_trained_array():
    model = {"a": jnp.ones(2), "b": jnp.ones(2)}
    inner = optax.stateless(lambda grads, _: grads | {"b": None})
    optim = jarp.optimizer(inner, bounds={"a": (0, None)})
    with pytest.raises(ValueError, match=r"no update for b\. .*exclude="):
        optim.update(model, optim.init(model), model)
