"""The GPT-2 examples, with tiny random weights."""

import runpy
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import ROOT, assert_same

import jarp_eqx as jarp
from jarp_eqx import trace

gpt2 = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "gpt2.py")))

LAYERS, HEADS, SIZE, WORDS, POSITIONS = 3, 2, 4, 11, 7
WIDTH = HEADS * SIZE
CONFIG = {
    "n_layer": LAYERS,
    "n_head": HEADS,
    "n_embd": WIDTH,
    "n_positions": POSITIONS,
    "vocab_size": WORDS,
    "layer_norm_epsilon": 0.01,  # large enough to show in the logits
}
TOKENS = np.array([3, 1, 4, 1, 10], np.int32)
WORD = 9


@pytest.fixture(autouse=True)
def broadcast_biases(strict_promotion):
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="module")
def weights():
    """The names and layouts are those in the file of `distilbert/distilgpt2`."""
    block = {
        "ln_1": (WIDTH,),
        "attn.c_attn": (WIDTH, 3 * WIDTH),
        "attn.c_proj": (WIDTH, WIDTH),
        "ln_2": (WIDTH,),
        "mlp.c_fc": (WIDTH, 4 * WIDTH),
        "mlp.c_proj": (4 * WIDTH, WIDTH),
    }
    parts = {f"h.{i}.{name}": s for i in range(LAYERS) for name, s in block.items()}
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    for name, shape in {**parts, "ln_f": (WIDTH,)}.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()}
    arrays |= {f"h.{i}.attn.bias": np.tri(POSITIONS)[None, None] for i in range(LAYERS)}
    return {f"transformer.{name}": a.astype(np.float32) for name, a in arrays.items()}


@pytest.fixture(scope="module")
def file(weights, tmp_path_factory):
    path = tmp_path_factory.mktemp("gpt2") / "model.safetensors"
    save_file(weights, path)
    return path


@pytest.fixture(scope="module")
def model(file):
    return gpt2.load(file, CONFIG)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def numpy_logits(weights, silenced=None):
    """GPT-2 in float64, one head at a time, less the `(layer, head)` given."""
    w = {k.removeprefix("transformer."): v.astype(float) for k, v in weights.items()}

    def linear(name, x):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def norm(name, x):
        spread = np.sqrt(x.var(1, keepdims=True) + CONFIG["layer_norm_epsilon"])
        x = (x - x.mean(1, keepdims=True)) / spread
        return x * w[f"{name}.weight"] + w[f"{name}.bias"]

    n = len(TOKENS)
    x = w["wte.weight"][TOKENS] + w["wpe.weight"][:n]
    for i in range(LAYERS):
        q, k, v = np.hsplit(linear(f"h.{i}.attn.c_attn", norm(f"h.{i}.ln_1", x)), 3)
        z = np.zeros_like(x)
        for head in range(HEADS):
            if (i, head) != silenced:
                own = slice(head * SIZE, (head + 1) * SIZE)
                match = q[:, own] @ k[:, own].T / np.sqrt(SIZE)
                match[np.triu_indices(n, 1)] = -np.inf
                z[:, own] = np.exp(log_softmax(match)) @ v[:, own]
        x = x + linear(f"h.{i}.attn.c_proj", z)
        u = linear(f"h.{i}.mlp.c_fc", norm(f"h.{i}.ln_2", x))
        u = u / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (u + 0.044715 * u**3)))
        x = x + linear(f"h.{i}.mlp.c_proj", u)
    return norm("ln_f", x) @ w["wte.weight"].T


def for_each_head(f):
    return np.array([[f(i, head) for head in range(HEADS)] for i in range(LAYERS)])


def test_logits_are_those_of_numpy(model, weights):
    logits = model(jnp.asarray(TOKENS))
    np.testing.assert_allclose(logits, numpy_logits(weights), atol=1e-5)


def test_exact_effects_are_those_of_numpy(model, weights):
    def score(*silenced):
        return log_softmax(numpy_logits(weights, silenced)[-1])[WORD]

    expected = for_each_head(score) - score()
    assert abs(expected).min() > 1e-3
    effects = gpt2.exact_effects(model, TOKENS, WORD)
    np.testing.assert_allclose(effects, expected, atol=1e-5)


def test_attribution_is_the_slope_of_a_patch(model):
    @jax.jit
    def scaled(layer, head, factor):
        def edit(z, n):
            return jnp.where(n == layer, z.at[:, head].multiply(factor), z)

        return trace.patch(gpt2.score, {"z": edit})(model, jnp.asarray(TOKENS), WORD)

    slopes = for_each_head(lambda *at: (scaled(*at, 0.98) - scaled(*at, 1.02)) / 0.04)
    assert abs(slopes).min() > 1e-3
    np.testing.assert_allclose(gpt2.attribution(model, TOKENS, WORD), slopes, atol=1e-4)


def test_a_file_with_more_layers_than_the_config_is_refused(file):
    with pytest.raises(ValueError, match=r"h\.2\.attn\.c_attn\.weight"):
        gpt2.load(file, CONFIG | {"n_layer": 2})


@pytest.fixture
def finetune(monkeypatch):
    monkeypatch.setitem(sys.modules, "gpt2", gpt2)
    return runpy.run_path(str(ROOT / "examples" / "finetune.py"))


def test_saved_adapters_load_only_with_their_alpha(model, finetune, tmp_path):
    adapted = finetune["with_adapters"](model, jax.random.key(1))
    finetune["save_adapters"](adapted, tmp_path / "adapters")
    saved = load_file(tmp_path / "adapters")
    assert sum(x.ndim > 1 for x in saved.values()) == 4  # no weight of the base
    assert_same(finetune["load_adapters"](model, tmp_path / "adapters"), adapted)
    with pytest.raises(ValueError, match=r"alpha: .* is 16\.0, but was 8\.0"):
        finetune["load_adapters"](model, tmp_path / "adapters", alpha=16.0)


def test_finetuning_trains_the_adapters_and_shares_the_base(model, finetune):
    adapted = finetune["with_adapters"](model, jax.random.key(0))
    params, build = jarp.parameters(adapted, select="**.lora_*")
    assert {*map(id, jax.tree.leaves(build))} == {*map(id, jax.tree.leaves(model))}
    np.testing.assert_allclose(adapted(jnp.asarray(TOKENS)), model(jnp.asarray(TOKENS)))
    with jax.numpy_dtype_promotion("standard"):
        trained = finetune["train"](params, build, [TOKENS[None]] * 60)
        before, after = (
            finetune["loss"](p, build, TOKENS[None]) for p in (params, trained)
        )
    assert len(trained) == 4
    assert after < 0.9 * before
