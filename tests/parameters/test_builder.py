import copy
import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support import assert_same, compilations, counted, primitives

import jarp_eqx as jarp

PARAMS, BUILD = jarp.parameters(models.Decay())


@pytest.mark.parametrize("jit", [jax.jit, jarp.filter_jit])
def test_a_profile_over_a_fixed_value_and_a_bound_compiles_once(jit):
    loss = counted(lambda params, build: build(params)(0.0))
    jitted = jit(loss)
    for offset in (1, 2, 3):
        model, bounds = models.Decay(offset=offset), {"fraction": (0, offset)}
        assert jitted(*jarp.parameters(model, bounds=bounds)) == 1 + offset
    changed = jarp.replace(BUILD, {"fixed.offset": jnp.float32(7)})
    assert (jitted(PARAMS, changed), len(loss.calls)) == (8, 1)


def test_builders_that_differ_do_not_share_a_program():
    run = jax.jit(lambda params, build: build(params))
    tree = {"a": jnp.ones(()), "b": jnp.zeros(()), "c": jnp.zeros(2), "k": 1}
    ties = [{"b": "a"}, {"b": lambda m: 2 * m["a"]}, {"b": lambda m: 3 * m["a"]}]
    assert [run(*jarp.parameters(tree, tie=tie))["b"] for tie in ties] == [1, 2, 3]
    for entry in (0, 1):
        _, build = jarp.parameters(tree, select=f"c[{entry}]")
        assert run({"c": jnp.ones(1)}, build)["c"].argmax() == entry
    assert run(*jarp.parameters(tree | {"k": 1.0}))["k"].dtype == "float32"
    assert run(*jarp.parameters(tree))["k"].dtype == "int32"


def test_vmap_gives_a_batch_of_whole_models():
    draws = jax.vmap(BUILD)(dict.fromkeys(PARAMS, jnp.zeros(3)))
    assert_same(draws, jarp.tree.stack([models.Decay()] * 3))


def test_a_warm_call_sends_nothing_and_compiles_nothing():
    mesh = models.Mesh([[1, 2]], [5, 6])
    options = {"exclude": "k[0]", "bounds": {"x": (0, None)}, "scale": {"k": 2}}
    params, build = jarp.parameters(mesh, **options)
    calls = [jax.jit(lambda build, params: build(params)), jarp.Builder.__call__]
    for call in calls:
        call(build, params)
        with jax.transfer_guard("disallow"), compilations() as seen:
            call(build, params)
        assert seen == []


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_are_kept(axis_type):
    mesh = jax.make_mesh((8,), ("i",), (axis_type,), devices=jax.devices("cpu"))
    columns = NamedSharding(mesh, jax.P(None, "i"))
    names = "plain", "bounded", "scaled", "fixed", "tied", "part"
    tree = jax.device_put(dict.fromkeys(names, np.ones((2, 8), "f4")), columns)
    params, build = jarp.parameters(
        tree,
        exclude=["fixed", "part[0,3]"],
        bounds={"bounded": (0, np.arange(2, 10))},
        scale={"scaled": 2},
        tie={"tied": "bounded"},
    )
    jitted = jax.jit(lambda build, params: build(params))
    for model in (build(params), jitted(build, params)):
        assert_same(model, tree, rtol=1e-6)
        for array in [*model.values(), params["bounded.raw"], params["scaled.raw"]]:
            assert array.sharding.is_equivalent_to(columns, 2)
    assert "all-gather" not in jitted.lower(build, params).compile().as_text()


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_it_pickles(clone):
    params, build = models.fit(jax.random.key(0))
    params = jax.tree.map(lambda u: u + 1, params)
    assert_same(clone(build)(params), build(params))
    assert clone(build).log_det(params) == build.log_det(params)
    assert jax.tree.structure(clone(build)) == jax.tree.structure(build)


@pytest.mark.parametrize("call", [BUILD, BUILD.log_det], ids=["build", "log_det"])
@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"amplitude.raw": 0.0}, "'fraction.raw' is missing"),
        (PARAMS | {"offset": 0.0}, "'offset' is no parameter"),
        (
            PARAMS | {"fraction.raw": jnp.ones(2)},
            r"'fraction.raw' needs .* \(\).*jax\.vmap",
        ),
        (PARAMS | {"fraction.raw": None}, "'fraction.raw' needs an array"),
        (PARAMS | {"fraction.raw": 1j}, "'fraction.raw' needs float32"),
    ],
)
def test_bad_params(call, params, message):
    with pytest.raises(ValueError, match=message):
        call(params)


def test_misuse():
    with pytest.raises(TypeError, match=r"structure\.unravel"):
        BUILD(jnp.zeros(2))
    with pytest.raises(TypeError, match=r"comes from jarp\.parameters"):
        jarp.Builder()
    with pytest.raises(AttributeError, match="immutable"):
        BUILD.offset = 1


def test_the_table():
    _, build = models.fit(jax.random.key(0))
    assert repr(build).splitlines() == [
        "path                role    value          rule",
        "decays.0.amplitude  free    float32[]      in [0, inf]",
        "decays.0.fraction   free    float32[]      in [0, 1]",
        "decays.0.offset     fixed   float32[] = 3",
        "decays.1.amplitude  tied    float32[]      to decays.0.amplitude",
        "decays.1.fraction   tied    float32[]      to <function half_of_the_first>",
        "decays.1.offset     fixed   float32[] = 0",
        "mesh.x              free    float32[1,2]   by Softplus",
        "mesh.k              1 free  float32[2]     scale 2",
        "others.0            fixed   key<fry>[]",
        "others.1            free    bfloat16[1]",
        "others.2            fixed   int64[2]",
        "Builder: 6 free entries; arrays fixed: 4, tied: 2",
    ]
    assert "to &lt;function half_of_the_first&gt;" in build._repr_html_()
    texts = [repr(jax.tree.map(str, build))]
    jax.eval_shape(lambda traced: texts.append(repr(traced)), build)
    assert all("in [..., inf]" in text for text in texts)


class Secret(jarp.Module):
    w: jax.Array = jarp.array(default=1.0, bounds=(0, None), repr=False)
    pin: jax.Array = jarp.array(default=4711.0, trainable=False, repr=False)
    salt: float = jarp.auto(default=4711.0, repr=False)
    rate: float = jarp.auto(default=0.25)
    eps: float = jarp.static(default=1e-5)


def test_the_table_lists_python_numbers_and_hides_what_is_hidden():
    _, build = jarp.parameters([Secret(), 0.5, 3])
    assert repr(build).splitlines()[1:-1] == [
        "0.w     free        float32[]  in [0, inf]",
        "0.pin   fixed       float32[]",
        "0.salt  not fitted  float      a Python float",
        "0.rate  not fitted  0.25       a Python float",
        "1       not fitted  0.5        a Python float",
        "2       not fitted  3          a Python int",
    ]
    assert "4711" not in build._repr_html_()


def test_no_error_shows_a_hidden_start():
    for start in (
        jarp.parameters,
        lambda m, **o: jarp.ravel(m, **o)[1].unconstrain([4711]),
    ):
        with pytest.raises(ValueError, match="w is not strictly inside") as error:
            start(Secret(4711.0), bounds={"w": (0, 1)})
        assert "4711" not in str(error.value)


def test_no_error_shows_a_hidden_value_that_is_tied_or_fixed():
    tree = [Secret(), jnp.ones(())]
    _, build = jarp.parameters(tree, exclude="0.w")
    for fail in (
        lambda: jarp.replace(build, {"fixed.0.w": -4711.0}),
        lambda: jarp.parameters(tree, tie={"0.w": lambda m: -4711 * m[1]}),
    ):
        with pytest.raises(ValueError, match=r"0\.w is outside its bounds") as error:
            fail()
        assert "4711" not in str(error.value)


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        (lambda x: {"k": x}, lambda x: {"bounds": {"k": (0, 9)}}),
        (lambda x: {"k": x}, lambda x: {"scale": {"k": x}}),
        (lambda x: {"k": x, "c": x}, lambda x: {"exclude": "c"}),
        (
            lambda x: {"k": jnp.full(3, x)},
            lambda x: {"transform": {"k": models.Softplus(x / 2)}},
        ),
    ],
)
def test_a_batch_of_builders_has_to_be_mapped_over(tree, options):
    starts = jnp.array([1.0, 2.0, 3.0])
    params, build = jax.vmap(lambda x: jarp.parameters(tree(x), **options(x)))(starts)
    for call in (jax.vmap(build), jax.vmap(build.log_det), build):
        with pytest.raises(ValueError, match="map over build too"):
            call(params)
    built = jax.vmap(lambda build, params: build(params))(build, params)
    assert_same(built, jax.vmap(tree)(starts), rtol=1e-6)


def test_a_fixed_array_keeps_its_shape_and_its_declared_bounds():
    params, build = jarp.parameters(models.Decay(), exclude="fraction")
    for value in (7.0, jnp.full(3, 7.0)):
        with pytest.raises(ValueError, match=r"fixed\.fraction.* is 7\.0.*outside"):
            jarp.replace(build, {"fixed.fraction": value})
    with pytest.raises(ValueError, match=r"fixed\.fraction has the shape \(3,\)"):
        jarp.replace(build, {"fixed.fraction": jnp.full(3, 0.5)})(params)
    with pytest.raises(TypeError, match=r"fixed\.offset is no array"):
        jarp.replace(build, {"fixed.offset": "1"})(params)
    changed = jarp.replace(build, {"fixed.fraction": 0.25})
    assert_same(changed(params), models.Decay(fraction=0.25))
    _, lifted = jarp.parameters(
        models.Decay(), exclude="fraction", bounds={"fraction": None}
    )
    assert jarp.replace(lifted, {"fixed.fraction": 7.0})(params).fraction == 7


def test_ties_and_transforms_are_freed():
    def use():
        tie, transform = (lambda m: 2 * m["a"]), Fresh()
        tree = {"a": jnp.ones(()), "b": jnp.ones(())}
        options = {"transform": {"a": transform}, "bounds": {"b": (0, None)}}
        params, build = jarp.parameters(tree, tie={"b": tie}, **options)
        assert build(params)["b"] == 2
        return weakref.ref(tie), weakref.ref(transform)

    class Fresh:
        __call__ = staticmethod(jnp.exp)
        inv = staticmethod(jnp.log)
        log_abs_det_jacobian = staticmethod(lambda u, x: u)

    use()
    with compilations() as seen:
        references = use()
    gc.collect()
    assert ([reference() for reference in references], seen) == ([None, None], [])


def test_only_a_tie_that_needs_checking_adds_a_host_callback():
    def has_callback(**options):
        params, build = jarp.parameters([models.Decay()] * 2, **options)
        step = jax.grad(lambda params, build: build(params)[1](1.0))
        return any("callback" in name for name in primitives(step, params, build))

    function = {"1.fraction": lambda m: m[0].fraction / 2}
    assert not has_callback(tie={"1.fraction": "0.fraction"})
    assert not has_callback(tie={"1.fraction": "0.fraction"}, exclude="0.fraction")
    assert not has_callback(tie=function, bounds={"1.fraction": None})
    assert has_callback(tie=function)
