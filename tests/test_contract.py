"""What the library must always do. No redesign may remove or weaken one of these."""

import gc
import tomllib
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import optree
import pytest
from jaxtyping import Array, Float, TypeCheckError
from support import ROOT, assert_same, counted

import jarp_eqx as jarp
from jarp_eqx import trace

X = jnp.arange(3.0)


@jarp.define
class Rod:
    x: Float[Array, " n"] = jarp.array()
    name: str = jarp.static(default="rod")
    extra: object = jarp.auto(default="none")


def test_array_is_data_static_is_metadata_and_auto_follows_its_value():
    assert_same(jax.tree.leaves(Rod([0.0, 1.0, 2.0])), [X])
    assert_same(jax.tree.leaves(Rod(X, extra=-X)), [X, -X])
    assert jax.tree.structure(Rod(X)) != jax.tree.structure(Rod(X, name="bar"))


def test_filter_jit_takes_strings_and_functions_and_traces_through_equinox(monkeypatch):
    monkeypatch.setattr(eqx, "filter_jit", counted(eqx.filter_jit))
    apply = jarp.filter_jit(lambda x, f, word: (f(x), word.upper()))
    assert_same(apply(X, jnp.negative, "a"), (-X, "A"))
    assert eqx.filter_jit.calls


def test_optree_partitions(monkeypatch):
    monkeypatch.setattr(optree, "tree_flatten", counted(optree.tree_flatten))
    arrays, static = jarp.tree.partition({"rod": Rod(X), "mode": "fit"})
    assert optree.tree_flatten.calls
    assert_same(arrays, [X])
    assert_same(jarp.tree.combine(arrays, static), {"rod": Rod(X), "mode": "fit"})


@pytest.mark.parametrize(
    "call",
    [
        lambda: Rod(jnp.eye(2)),
        lambda: Rod(X, name=1),
        lambda: jarp.lax.cond(X > 0, jnp.sin, jnp.cos, X),
    ],
    ids=["shape", "type", "lax"],
)
def test_annotations_and_the_arguments_of_lax_are_checked(call):
    with pytest.raises(TypeCheckError):
        call()


def test_ravel_gives_a_vector_and_a_structure_that_flattens_a_like_tree():
    flat, structure = jarp.ravel(Rod(X))
    assert isinstance(structure, jarp.Structure)
    assert_same((flat, structure.ravel(Rod(2 * X))), (X, 2 * X))


def test_unravel_rebuilds_a_tree_shapes_a_lone_array_and_returns_a_match():
    rod, matrix = Rod(X), jnp.eye(2)
    assert_same(jarp.ravel(rod)[1].unravel(-X), Rod(-X))
    assert_same(jarp.ravel(matrix)[1].unravel(matrix.ravel()), matrix)
    assert jarp.ravel(rod)[1].unravel(rod) is rod


def test_lax_tries_jax_and_then_runs_the_same_callbacks_in_python():
    def total(prices):
        def body(state):
            return state[0] + 1, state[1] + prices[state[0]]

        return jarp.lax.while_loop(lambda state: state[0] < 3, body, (0, 0))[1]

    with jarp.options(fallback="raise"):
        assert total(jnp.array([10, 20, 30])) == 60
    with pytest.warns(jarp.FallbackWarning):
        assert total([10, 20, 30]) == 60


def test_fallback_jit_does_the_same_and_remembers_the_failure():
    pick = counted(lambda i: [10, 20, 30][i])
    with jarp.options(fallback="silent"):
        assert [jarp.fallback_jit(pick)(jnp.int32(i)) for i in (0, 2)] == [10, 30]
    assert len(pick.calls) == 3  # one trace, and two runs


def test_first_true_index_takes_scalars_and_arrays():
    assert jarp.first_true_index([False, True, True]) == 1
    assert jarp.first_true_index([X > 1, X > 0]).tolist() == [2, 1, 0]


def test_filtered_transforms_stack_and_their_cache_dies_with_the_function():
    def power(x, kind):
        return x ** {"square": 2}[kind]

    slope = jarp.filtered(jax.vmap)(jarp.filtered(jax.grad)(power))
    assert_same(jarp.filtered(jax.jit)(slope)(X, "square"), 2 * X)
    alive = weakref.ref(power)
    del power, slope
    gc.collect()
    assert alive() is None


def test_a_composite_is_one_named_operation_that_override_replaces():
    double = jax.jit(jarp.composite(lambda x: 2 * x, name="contract.double"))
    assert "contract.double" in double.lower(X).as_text()
    with trace.override("contract.double", jnp.negative):
        assert_same(double(X), -X)


def test_fold_tag_and_memoize_steer_a_trace():
    def f(x):
        with trace.fold():
            table = jnp.cumsum(X)
        with trace.tag("waves"), trace.memoize():
            return jnp.sin(x) + jnp.sin(x) + table

    program = jax.make_jaxpr(f)(X)
    assert [e.primitive.name for e in program.eqns] == ["sin", "add", "add"]
    assert [tags for _, tags in trace.tagged(program)] == [{"waves"}] * 3


def test_collect_and_inject_reach_into_compiled_code():
    f = jax.jit(lambda x: trace.checkpoint(x + 1, key="h") ** 2)
    with trace.inject(values={"h": [5.0]}), trace.collect() as got:
        assert [f(2.0), f(2.0)] == [25, 9]
    assert got == {"h": [5, 3]}


def test_the_cuda_extras_and_the_files_of_the_project():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in ("cuda12", "cuda13"):
        assert project["optional-dependencies"][extra] == [f"jax[{extra}]"]
    for path in ("src/jarp_eqx", "tests", "notebooks", "mkdocs.yml"):
        assert (ROOT / path).exists()
