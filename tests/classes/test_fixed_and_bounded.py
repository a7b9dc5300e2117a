"""The options `trainable` and `bounds`, and ints where floats are meant."""

import copy

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import sparse
from jaxtyping import Array, Complex, Float, Inexact, Int, Real, TypeCheckError
from models import Decay, Softplus
from support import assert_same, compilations, counted

import jarp_eqx as jarp

ONE = jnp.ones(())


class Plain(eqx.Module):
    rate: Float[Array, "..."] = jarp.array(bounds=(0, [1, 2]), default=[0.5, 0.5])
    table: object = jarp.auto(trainable=False, default=None)
    gain: object = jarp.auto(bounds=(0.1, None), default=1)


def test_the_options_add_no_leaf_and_stop_no_gradient():
    assert_same(jax.tree.leaves(Decay(2.0)), list(jnp.array([2.0, 0.5, 0.0])))
    assert jax.grad(lambda d: d(0.0))(Decay()).offset == 1


def test_a_fixed_field_is_an_ordinary_array_for_saving_and_transforms():
    decay = Decay(offset=3.0)
    assert jarp.state_dict(decay)["offset"] == 3
    assert jax.vmap(lambda x: Decay(offset=x))(jnp.ones(2)).offset.shape == (2,)
    add = lambda i, d: jarp.replace(d, offset=d.offset + 1)  # noqa: E731
    assert jarp.fori_loop(0, 2, add, decay).offset == 5
    flat, structure = jarp.ravel(decay)
    assert (structure.size, structure.unravel(flat / 2).offset) == (2, 3)
    assert jax.tree.leaves(jarp.tree.mask(decay)) == [True, True, False]


def test_adamw_leaves_a_buffer_identical_with_one_trace():
    model = Plain(table=eqx.nn.Linear(2, 2, key=jax.random.key(0)))
    optimiser = optax.adamw(0.1, weight_decay=0.5)

    @counted
    def step(model, state):
        grads = jarp.filter_grad(lambda m: m.table(m.rate).sum() ** 2)(model)
        params = eqx.filter(model, jarp.tree.mask(model))
        updates, state = optimiser.update(grads, state, params)
        return eqx.apply_updates(model, updates), state

    trained, state = model, optimiser.init(eqx.filter(model, jarp.tree.mask(model)))
    with jax.numpy_dtype_promotion("standard"):
        for _ in range(100):
            trained, state = jarp.filter_jit(step)(trained, state)
    assert_same(trained.table, model.table)
    assert (trained.rate != model.rate).all()
    assert len(step.calls) == 1


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ((1, 1), 1.0, "lower bound must be below"),
        (([0, 2], 1), [0.5, 0.5], "lower bound must be below"),
        ((None, np.nan), 1.0, "lower bound must be below"),
        (([0] * 2, [1] * 3), 1.0, "do not broadcast"),
        (([0, 0], None), 1.0, "do not broadcast"),
        ((0, None), 1, "is int32"),
        ((0, None), 1j, "is complex64"),
        ((1j, None), 1.0, "must be real"),
        (0, 1.0, "a pair"),
    ],
)
def test_bad_bounds_name_the_field(options, value, message):
    def declare_and_build():
        class A(jarp.Module):
            k: Array = jarp.array(bounds=options)

        A(value)

    with pytest.raises((TypeError, ValueError), match=rf"A\.k.*{message}"):
        declare_and_build()


def test_bad_options():
    with pytest.raises(TypeError, match="static field option 'trainable'"):
        jarp.static(trainable=False)
    with pytest.raises(TypeError, match="use True or False"):
        jarp.array(trainable="no")


def test_a_concrete_value_outside_is_refused_and_changes_nothing():
    decay, message = Decay(), r"Decay\.fraction is 1\.5.*bounds \[0\.0, 1\.0\]"
    for call in (
        lambda: Decay(fraction=1.5),
        lambda: jax.jit(lambda: Decay(fraction=1.5))(),
        lambda: setattr(decay, "fraction", jnp.array(1.5)),
        lambda: jarp.replace([decay], {"**.fraction": 1.5}),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert decay.fraction == 0.5
    with pytest.raises(ValueError, match=r"Plain\.rate\[1,0\] is 1\.5"):
        Plain([[1, 1.5], [1.5, 1]])
    for outside in (0.05, np.float32("nan"), [np.zeros(1)]):
        with pytest.raises(ValueError, match=r"Plain\.gain"):
            Plain(gain=outside)
    assert Plain(gain=np.float32(0.1)).gain == np.float32(0.1)  # on the bound


def test_tracers_and_unflatten_are_not_checked():
    assert jax.jit(lambda x: Decay(fraction=x))(2.0).fraction == 2
    assert jax.tree.map(jnp.negative, Decay()).amplitude == -1
    assert eqx.filter_eval_shape(Decay).fraction.shape == ()


def test_describe_shows_scalars_and_marks():
    assert repr(jarp.tree.describe([Decay(offset=0.25)])).splitlines()[1:4] == [
        "0.amplitude  data         float32[] = 1 in [0, inf]      4",
        "0.fraction   data         float32[] = 0.5 in [0, 1]      4",
        "0.offset     data, fixed  float32[] = 0.25               4",
    ]
    assert "=" not in repr(jarp.tree.describe(eqx.filter_eval_shape(Decay)))


@pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (Float[Array, ""], 50, jnp.float32(50)),
        ("Float[Array, ' n'] | None", [0, 1], jnp.array([0.0, 1.0])),
        (dict[str, Float[Array, ""]], {"a": 10**20}, {"a": jnp.float32(1e20)}),
        (Float[Array, " n"], np.arange(2), jnp.array([0.0, 1.0])),
        (Float[Array, " n"], [np.int64(2**40), 1], jnp.array([2.0**40, 1])),
        (Complex[Array, ""], 0, jnp.complex64(0)),
        (Complex[Array, " n"], [0.5, 1j], jnp.array([0.5, 1j])),
        (Complex[Array, " n"], np.ones(1), jnp.ones(1, "c8")),
        (Inexact[Array, ""], 1, jnp.float32(1)),
        (Int[Array, ""], 50, jnp.int32(50)),
        (Real[Array, ""], 50, jnp.int32(50)),
        (Float[Array, ""] | Array, 50, jnp.int32(50)),
    ],
)
def test_numbers_take_the_kind_that_the_annotation_asks_for(
    hint, value, expected, base
):
    class A(base):
        k: hint = jarp.array()

    assert_same([A(value).k, jarp.replace(A(value), k=value).k], [expected] * 2)


@pytest.mark.parametrize("value", [np.array(2**24 + 1), jnp.array(1), True, np.True_])
def test_jax_integers_bools_and_what_would_be_rounded_stay_what_they_are(value):
    with pytest.raises(TypeCheckError, match=r"Decay\.offset"):
        Decay(offset=value)


@pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
@pytest.mark.parametrize(("size", "programs"), [(1000, 0), (20_001, 1)])
def test_many_bounded_fields_take_one_program_at_most(base, size, programs):
    class A(base):
        a: Array = jarp.array(bounds=(0, None))
        b: Array = jarp.array(bounds=(0, [2, 3]))

    class B(A):
        c: Array = jarp.array(bounds=(None, 2))

    class C(B):
        pass

    jax.clear_caches()
    ones = jax.device_put(np.ones((size, 2), "f4"))
    with compilations() as seen, jax.transfer_guard_host_to_device("disallow"):
        C(ones, ones, ones), C(ones, ones, ones)
    assert len(seen) == programs
    assert C(ones, ones.at[7, 1].set(2.5), ones).b[7, 1] == 2.5
    for value in (2.5, np.nan):
        with pytest.raises(ValueError, match=rf"C\.b\[7,0\] is {value}"):
            C(ones, ones.at[7, 0].set(value), ones)


def test_replace_checks_only_the_bounds_of_what_it_changes():
    outside = jax.tree.map(jnp.negative, Decay())
    assert jarp.replace(outside, fraction=0.25).amplitude == -1


def test_describe_marks_a_value_outside_its_bounds():
    outside = (
        jax.tree.map(lambda x: -3 * x, Decay()),
        jax.tree.map(jnp.negative, Plain()),
    )
    text = repr(jarp.tree.describe(outside))
    assert "= -3 outside [0, inf]" in text
    assert "float32[2] outside [0, ...]" in text
    for inside in (Plain(), jarp.tree.label(Plain(), {"**": jnp.array(7)})):
        assert "outside" not in repr(jarp.tree.describe(inside))


def test_a_selected_fixed_field_gets_no_zero_for_its_gradient():
    decay, loss = Decay(), lambda d: 3 * d.amplitude + d.offset
    structure = jarp.ravel(decay, select=["amplitude", "offset"])[1]
    for each in (structure, copy.copy(structure)):
        with pytest.raises(ValueError, match=r"offset is in the.*equinox\.filter_grad"):
            each.ravel(jarp.filter_grad(loss)(decay))
    assert structure.ravel(eqx.filter_grad(loss)(decay)).tolist() == [3, 1]


@pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
@pytest.mark.parametrize("decorate", [lambda cls: cls, jarp.define(kw_only=True)])
@pytest.mark.parametrize(
    ("options", "lifted", "free"),
    [
        ({"trainable": False}, {"trainable": True}, []),
        ({"bounds": (0, 2)}, {"bounds": None}, [0.0]),
        ({"transform": Softplus(jnp.zeros(()))}, {"transform": None}, [0.5413249]),
    ],
)
def test_a_field_declared_again_keeps_its_options(
    base, decorate, options, lifted, free
):
    def free_values(module):
        return [float(x) for x in jarp.parameters([module, ONE])[0].values()][:-1]

    subclasses = []

    @decorate
    class A(base):
        k: Array = jarp.array(**options)

        def __init_subclass__(cls):
            subclasses.append(cls.__name__)

    class Between(A):
        pass

    for default in (jarp.array(default=1.0), eqx.field(default=1.0), 1.0):

        @decorate
        class B(Between):
            k: Array = default

        class Later(B):
            k: Array = 1.0

        assert free_values(B()) == free_values(Later()) == pytest.approx(free)

    class C(A):
        k: Array = jarp.array(default=1.0, **lifted)

    assert free_values(C()) == [1.0]
    assert free_values(A(k=1.0)) == pytest.approx(free)
    assert {*subclasses} == {"Between", "B", "Later", "C"}


def test_inherited_bounds_refuse_a_value_and_new_ones_replace_them():
    class Late(Decay):
        fraction: Float[Array, ""] = 0.9

    class Wide(Decay):
        fraction: Float[Array, ""] = jarp.array(bounds=(0, 9), default=2)

    with pytest.raises(ValueError, match=r"Late\.fraction is 2.*outside"):
        Late(fraction=2)
    assert Wide().fraction == 2


@pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
def test_a_second_base_does_not_lose_its_options(base):
    class Base(base):
        k: Array = jarp.array(default=1.0)

    class Logged(Base):
        pass

    class Fixed(Base):
        k: Array = jarp.array(default=1.0, trainable=False)

    class Freed(Fixed):
        k: Array = jarp.array(default=1.0, trainable=True)

    class Quiet(Fixed):
        pass

    def is_trained(*bases):
        return jarp.tree.mask(type(base)("Both", bases, {})()).k

    assert is_trained(Logged, Fixed) is is_trained(Fixed, Logged) is False
    assert is_trained(Quiet, Freed) is True


def test_a_field_declared_again_without_a_marker_is_still_converted():
    class Doubled(eqx.Module):
        k: Array = jarp.array(trainable=False)

        def __post_init__(self):
            self.k = 2 * self.k

    class Given(Doubled):
        k: Array = 1.0

    assert_same([Given().k, Given([1, 2]).k], [jnp.float32(2), jnp.array([2, 4])])
    assert_same(jarp.replace(Given(), k=3.0).k, jnp.float32(3))


@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
@pytest.mark.parametrize("marker", [jarp.array, jarp.auto])
def test_bounds_on_a_sparse_matrix_are_for_its_values(kind, marker):
    class Graph(jarp.Module):
        weights: object = marker(bounds=(0.25, 1))

    matrix = kind.fromdense(jnp.eye(3) / 2)
    graph = Graph(matrix)
    rows = jarp.tree.describe(graph).to_dict()["value"]
    assert [row for row in rows if "[0.25, 1]" in row] == ["float32[3] in [0.25, 1]"]
    with pytest.raises(ValueError, match=r"Graph\.weights.* 2.*outside"):
        Graph(kind.fromdense(2 * jnp.eye(3)))
    moved = eqx.tree_at(lambda g: g.weights.data, graph, jnp.full(3, 2.0))
    assert "outside [0.25, 1]" in repr(jarp.tree.describe(moved))
