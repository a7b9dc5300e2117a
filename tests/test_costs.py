"""What a call costs follows what it must touch: counts of bytes, calls and programs."""

import contextlib
import gc
import tracemalloc
from collections.abc import Collection

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import compilations, counted, python_calls

import jarp_eqx as jarp

SIZE = 1_000_000  # 4 MB
LITTLE = SIZE  # bytes


@contextlib.contextmanager
def allocating():
    """The peak on the host in a block, and the arrays that it leaves on the device."""

    def on_device():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    used, before = {}, on_device()
    tracemalloc.start()
    try:
        yield used
        used["host"] = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    used["device"] = on_device() - before


def large(bounds, size=SIZE):
    tree = {"a": jnp.ones(()), "w": jnp.ones((size // 4, 4)), "z": jnp.ones(())}
    return lambda: jarp.ravel(tree, bounds=bounds)


BOUNDS = {
    "two scalars": {"a": (0, None), "z": (0, 2)},
    "a large field": {"w": (0, None)},
    "by column": {"w": (0, [2, 3, 4, np.inf])},
}
any_bounds = pytest.mark.parametrize("bounds", BOUNDS.values(), ids=BOUNDS)


@any_bounds
def test_bounds_add_nothing_to_the_memory_of_a_vector(bounds):
    ravel = large(bounds)
    ravel()  # compiling allocates
    with allocating() as used:
        flat, structure = ravel()
    assert used["host"] < LITTLE
    assert flat.nbytes <= used["device"] < flat.nbytes + 1000
    assert structure.upper.shape == flat.shape


def test_ravel_under_eval_shape_allocates_nothing_large():
    tree = {"w": jax.ShapeDtypeStruct((50 * SIZE,), "f4"), "k": jnp.ones(3)}
    with allocating() as used:
        jax.eval_shape(lambda t: jarp.ravel(t, bounds={"k": (0, None)})[0], tree)
    assert used["host"] < LITTLE


@pytest.mark.parametrize("bounds", [*BOUNDS.values(), None], ids=[*BOUNDS, "none"])
@pytest.mark.parametrize("name", ["constrain", "unconstrain", "log_det", "unravel"])
def test_a_warm_map_sends_nothing(bounds, name):
    flat, structure = large(bounds, 20_000)()
    call = getattr(structure, name)
    call(flat)
    with jax.transfer_guard_host_to_device("disallow"), compilations() as seen:
        call(flat)
    assert seen == []


def test_log_det_without_bounds_reads_no_vector():
    _, structure = large(None)()
    batch = np.broadcast_to(np.float32(1), (3, structure.size))
    structure.log_det(batch)
    with allocating() as used:
        assert structure.log_det(batch).tolist() == [0, 0, 0]
    assert used["host"] < LITTLE


def test_warm_calls_with_an_entry_mask_or_a_missing_gradient_send_nothing():
    tree = {"w": jnp.ones(5000), "v": jnp.ones(5000)}
    flat, structure = jarp.ravel(tree, exclude="w[0]")
    for guard in ("allow", "disallow"):
        with jax.transfer_guard(guard):
            structure.unravel(flat)
            vector = structure.ravel(tree | {"v": None})
    assert vector.sum() == 4999


def test_parameters_and_build_copy_nothing_large_but_a_tied_array():
    tree = {"base": jnp.ones(SIZE), "w": jnp.ones(SIZE), "k": jnp.ones(())}
    options = {"bounds": {"k": (0, None)}, "tie": {"base": "w"}}
    for given in ({"exclude": "base"}, options, {"tie": {"base": lambda m: m["w"]}}):
        jarp.parameters(tree, **given)
        with allocating() as used:
            params, build = jarp.parameters(tree, **given)
            model = build(params)
        assert used["host"] < LITTLE
        # A tied array has its own buffer, so that the model can be donated.
        assert used["device"] < LITTLE + ("tie" in given) * tree["w"].nbytes
        assert model["w"] is tree["w"]


class Tagger(jarp.Module):
    weight: jax.Array = jarp.array()
    table: jax.Array = jarp.array(trainable=False)
    words: Collection[str | int] = jarp.static()


BESIDE_A_VOCABULARY = {
    "mask": lambda m: jarp.tree.mask(m, "**.weight"),
    "label": lambda m: jarp.tree.label(m, {"**": 0}),
    "find": lambda m: jarp.tree.find(m, "w*t"),
    "filter_grad": jarp.filter_grad(lambda m: m.weight.sum()),
    "parameters": jarp.parameters,
    "ravel": jarp.ravel,
    "replace": lambda m: jarp.replace(m, {"weight": m.table}),
    "state_dict": lambda m: jarp.load_state_dict(m, jarp.state_dict(m)),
    "typed": jarp.typed(lambda m: None, share_axes=True),
    "filter_jit": lambda m: jarp.filter_jit(lambda m: m)(m),
    "cond": lambda m: jarp.cond(True, eqx.Partial(id_), eqx.Partial(id_), m),
}


def id_(x):
    return x


@pytest.mark.parametrize("call", BESIDE_A_VOCABULARY.values(), ids=BESIDE_A_VOCABULARY)
@pytest.mark.parametrize("kind", [tuple, list, set, frozenset, dict.fromkeys])
def test_no_word_of_a_vocabulary_is_visited(call, kind):
    def calls(count):
        model = Tagger([1.0], [2.0], kind(map(str, range(count))))
        return python_calls(lambda: (call(model), call(jax.tree.map(id_, model))))

    assert calls(3000) < calls(300) + 1000


def test_a_pattern_still_reaches_into_a_vocabulary():
    model = Tagger([1.0], [2.0], list(map(str, range(300))))
    assert jarp.tree.find(model, ["words.7", "**.9"]) == {
        "words.7": "7",
        "words.9": "9",
    }
    assert jarp.tree.find(model, "words")["words"] is model.words
    assert jarp.replace(model, {"*.7": "seven"}).words[6:8] == ["6", "seven"]
    last = jarp.filter_jit(lambda m: m.words[-1])
    assert last(model) == "299"
    model.words[-1] = word = type("Word", (str,), {})("299")
    assert last(model) is word


def test_a_large_set_is_the_same_in_any_order_and_its_changes_are_seen():
    numbers = [1024 * n for n in range(300)]  # they collide, so their order shows
    model = Tagger([1.0], [2.0], set(numbers))
    numbers.reverse()
    other = set(numbers)
    assert list(other) != list(model.words)
    before = jax.tree.structure(model)
    assert before == jax.tree.structure(Tagger([1.0], [2.0], other))
    model.words.remove(0)
    model.words.add(False)
    assert jax.tree.structure(model) != before


def test_a_derived_value_does_not_read_a_large_numpy_array_and_is_never_stale():
    class Data(eqx.Module):
        rows: np.ndarray
        first = jarp.derived(counted(lambda self: self.rows[0]))

    data = Data(np.zeros(SIZE, "f4"))
    with allocating() as used:
        assert data.first == data.first == 0
    data.rows[0] = 1
    assert (data.first, used["host"] < LITTLE) == (1, True)
