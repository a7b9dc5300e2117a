import collections
import functools
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import models
import pytest
from jaxtyping import Array, Float, TypeCheckError
from models import Registered
from support import assert_same

import jarp_eqx as jarp

NET = models.net()


def test_changes_at_any_depth_leave_the_original_alone():
    head = eqx.nn.Linear(4, 2, key=jax.random.key(1))
    new = jarp.replace(NET, {"blocks.*.heads": 4, "head": head}, steps=7)
    assert [block.heads for block in new.blocks] == [4, 4]
    assert new.head is head
    assert_same(new.steps, jnp.int32(7))
    assert new.blocks[0].attn is NET.blocks[0].attn
    assert_same(NET, models.net())


def test_it_agrees_with_tree_at_on_leaves():
    zeros = jnp.zeros(4)
    expected = eqx.tree_at(lambda n: [b.attn.bias for b in n.blocks], NET, [zeros] * 2)
    assert_same(jarp.replace(NET, {"blocks.**.bias": zeros}), expected)


def test_a_module_on_the_way_converts_and_checks_all_its_changes_at_once():
    new = jarp.replace(NET, {"blocks.0.gain": [1.0] * 3, "blocks.0.heads": 3})
    assert_same(new.blocks[0].gain, jnp.ones(3))
    with pytest.raises(ValueError, match=r"(?s)must divide.*Block at blocks\.1"):
        jarp.replace(NET, {"blocks.1.heads": 3})
    with pytest.raises(TypeCheckError, match=r"Block\.heads"):
        jarp.replace(NET, {"blocks.*.heads": "four"})


def test_the_later_pattern_wins():
    def heads(changes):
        return [block.heads for block in jarp.replace(NET, changes).blocks]

    assert heads({"**.heads": 1, "blocks.0.heads": 4}) == [4, 1]
    assert heads({"blocks.0.heads": 4, "**.heads": 1}) == [1, 1]
    other = jarp.replace(NET.blocks[0], heads=1)
    assert heads({"blocks.0": other, "**.heads": 4}) == [4, 4]
    assert heads({"**.heads": 4, "blocks.0": other}) == [1, 4]
    with pytest.raises(ValueError, match="matches nothing"):
        jarp.replace({"a": {"b": 1}}, {"a": {"c": 1}, "a.b": 2})


def test_every_kind_of_node():
    pair = collections.namedtuple("Pair", "a b")

    def make(v, label):
        return {
            "z": [pair(v, 0), (v,), Registered(v, label)],
            "d": collections.defaultdict(list, k=v),
            "o": collections.OrderedDict(z=v, a=0),
            "m": models.Plain(meta={"k": [v]}, either=None if v == 1 else v),
            "p": jax.tree_util.Partial(max, v).args,
        }

    paths = "z.0.a z.1.0 z.2.data d.k o.z m.meta.k.0 m.either p.0".split()  # noqa: SIM905
    new = jarp.replace(make(1, "a"), dict.fromkeys(paths, 2) | {"z.2.meta": "b"})
    assert repr(new) == repr(make(2, "b"))


def test_by_class_and_by_predicate():
    new = jarp.replace(NET, {eqx.nn.Dropout: eqx.nn.Identity(), "**.heads": 1})
    assert [type(block.drop) for block in new.blocks] == [eqx.nn.Identity] * 2
    assert jarp.replace([jnp.ones(2), jnp.eye(2)], {lambda x: x.ndim > 1: 0})[1] == 0
    with pytest.raises(
        ValueError, match="replace: the class LayerNorm matches nothing"
    ):
        jarp.replace(NET, {eqx.nn.LayerNorm: None})


def test_a_later_rule_reaches_into_the_value_of_a_class_rule():
    changes = {eqx.nn.Dropout: eqx.nn.Dropout(0.1), "blocks.1.drop.p": 0.2}
    assert [block.drop.p for block in jarp.replace(NET, changes).blocks] == [0.1, 0.2]


def test_an_array_in_a_static_field_is_refused():
    with pytest.raises(TypeError, match=r"Linear\.in_features is metadata"):
        jarp.replace(NET, {"head.in_features": jnp.array(4)})
    with pytest.raises(TypeError, match=r"meta is metadata"):
        jarp.replace(Registered(1, 2), {"meta": jnp.array(4)})

    class Plain(jarp.Module):
        size: object = eqx.field(static=True)

    with (
        warnings.catch_warnings(action="ignore"),  # Equinox warns first
        pytest.raises(TypeError, match=r"Plain\.size is metadata"),
    ):
        Plain(jnp.array(4))


@pytest.mark.parametrize("marker", [jarp.array, jarp.field, eqx.field])
def test_a_change_inside_a_field_does_not_convert_the_rest_again(marker):
    class Rates(eqx.Module):
        rates: dict = marker(converter=lambda d: {k: jnp.log(d[k]) for k in d})

    rates = Rates({"a": 10.0, "b": 100.0})
    new = jarp.replace(rates, {"rates.a": 20.0})
    assert (new.rates["a"], new.rates["b"]) == (20, jnp.log(100.0))
    whole = jarp.replace(rates, {"rates": {"a": 1.0, "b": 1.0}, "rates.b": 7.0})
    assert whole.rates == {"a": 0, "b": 7}


def test_bad_arguments():
    with pytest.raises(TypeError, match="by pattern"):
        jarp.replace(NET, NET.head)


class TestByKeyword:
    def test_static_fields_converters_and_no_init(self):
        linear = eqx.nn.Linear(2, 3, key=jax.random.key(0))
        changed = jarp.replace(linear, bias=None, use_bias=False)
        assert (changed.use_bias, linear.use_bias) == (False, True)
        assert_same(changed(jnp.ones(2)), linear.weight @ jnp.ones(2))
        plain = jarp.replace(models.Plain(), x=[1, 2], either="now metadata")
        assert_same(jax.tree.leaves(plain), [jnp.array([1, 2])])

    def test_converters_do_not_rerun_and_caches_stay_behind(self):
        class Once(eqx.Module):
            a: int = eqx.field(converter=lambda v: v + 1)
            b: int = 0

            @functools.cached_property
            def total(self):
                return self.a + self.b

        once = Once(0)
        assert (once.total, jarp.replace(once, b=5).total) == (1, 6)

    def test_checks_run(self):
        with pytest.raises(TypeCheckError, match=r"Layer\.weight"):
            jarp.replace(models.layer(), weight=jnp.ones((3, 3)))
        with pytest.raises(TypeCheckError, match=r"Layer\.bias"):
            jarp.replace(models.layer(), bias=jnp.ones((4, 2)))
        both = jarp.replace(models.layer(), weight=jnp.ones((3, 3)), bias=jnp.ones(3))
        assert both.bias.shape == (3,)

    def test_bad_arguments(self):
        with pytest.raises(TypeError, match="no field 'z'; its fields are x"):
            jarp.replace(models.Plain(), z=1)
        with pytest.raises(TypeError, match="Equinox module"):
            jarp.replace({}, a=1)

    def test_a_batch_made_by_vmap(self):
        make = jax.vmap(jax.vmap(lambda b: models.Layer(jnp.ones((2, 3)), b)))
        batch = make(jnp.ones((5, 4, 2)))
        assert jarp.replace(batch, name="b").name == "b"
        assert jarp.replace(batch, bias=2 * batch.bias).bias.shape == (5, 4, 2)
        assert jarp.replace(batch, gain=jnp.ones((5, 4))).gain.shape == (5, 4)
        for change in ({"name": 1}, {"bias": jnp.ones((5, 4, 3))}):
            with pytest.raises(TypeCheckError):
                jarp.replace(batch, **change)

    @pytest.mark.parametrize("shape", [(5, 2), (2,)])
    def test_the_fields_of_a_batch_keep_one_size(self, shape):
        batch = jarp.tree.stack([models.layer()] * 3)
        with pytest.raises(ValueError, match=r"a batch.*float32\[3,2,3\] and bias"):
            jarp.replace(batch, bias=jnp.ones(shape))
        five = jarp.replace(batch, weight=jnp.ones((5, 2, 3)), bias=jnp.ones((5, 2)))
        assert len(jarp.tree.unstack(five)) == 5

    @pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
    def test_check_init_sees_every_member(self, base):
        class Span(base):
            low: Float[Array, ""]
            high: Float[Array, ""]

            def __check_init__(self):
                if self.low > self.high:
                    raise ValueError("the wrong way round")

        batch = jarp.tree.stack([Span(jnp.zeros(()), jnp.ones(()))] * 2)
        assert jarp.replace(batch, low=jnp.array([0.5, 1.0])).low[1] == 1
        with pytest.raises(ValueError, match=r"(?s)wrong way round.*member\[1\]"):
            jarp.replace(batch, low=jnp.array([0.5, 2.0]))
        with pytest.raises(ValueError, match="same leading axes"):
            jarp.replace(batch, low=jnp.zeros(5))

    def test_check_init_sees_one_element_of_a_batch(self):
        class Vector(eqx.Module):
            x: Float[Array, " n"]
            name: str = jarp.static(default="v")

            def __check_init__(self):
                if self.x.ndim != 1 or not self.name:
                    raise ValueError("invalid")

        batch = jax.vmap(Vector)(jnp.ones((4, 2)))
        assert jarp.replace(batch, name="w").name == "w"
        for obj in (batch, Vector(jnp.ones(2))):
            with pytest.raises(ValueError, match="invalid"):
                jarp.replace(obj, name="")

    @pytest.mark.parametrize("base", [jarp.Module, eqx.Module])
    @pytest.mark.parametrize("hint", [Array, Float[Array, " n"], "not a type"])
    def test_only_annotations_make_a_batch(self, base, hint):
        class Ball(base):
            x: hint

            def __check_init__(self):
                if jnp.sum(self.x**2) > 1:
                    raise ValueError("too long")

        with jarp.options(typecheck=hint != "not a type"):
            drifted = jax.tree.map(lambda x: x + 0.5, Ball(jnp.full(4, 0.25)))
            with pytest.raises(ValueError, match="too long"):
                jarp.replace(drifted, x=jnp.full(4, 0.9))
            assert jarp.replace(drifted, x=jnp.zeros(4)).x.sum() == 0

    def test_a_batch_is_one_with_the_checks_off_too(self):
        class Unit(jarp.Module):
            x: Float[Array, " n"]

            def __check_init__(self):
                assert self.x.sum() == 1

        batch = jarp.tree.stack([Unit(jnp.array([1.0, 0.0]))] * 2)
        with jarp.options(typecheck=False):
            assert jarp.replace(batch, x=jnp.eye(2)).x[1, 1] == 1

    def test_trees_of_other_leaves(self):
        mask = jax.tree.map(lambda _: True, models.layer())
        assert jarp.replace(mask, name="mask").weight is True


@pytest.mark.parametrize("rule", ["fraction", "**.fraction"])
def test_a_natural_value_is_not_put_in_place_of_a_raw_one(rule):
    params, build = jarp.parameters(models.Decay())
    with pytest.raises(ValueError, match=r"fraction is held as 'fraction\.raw'"):
        jarp.replace(params, {rule: 0.25})
    assert build(jarp.replace(params, {"fraction.raw": jnp.zeros(())})).fraction == 0.5
    assert jarp.replace(params, {"*": 0}) == dict.fromkeys(params, 0)
