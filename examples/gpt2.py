"""Find the attention heads of DistilGPT-2 that its next word depends on.

    uv run --group gpt2 examples/gpt2.py ["another prompt"]

The first run downloads 350 MB of weights. The picture goes to `gpt2_heads.png`.
Attribution is a linear estimate, so it can miss, most of all in the first layer.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int
from safetensors.numpy import load_file

import jarp_eqx as jarp
from jarp_eqx import trace

REPOSITORY = "distilbert/distilgpt2"
PROMPT = "The Empire State Building is in the city of New"


# Fields have the names that the weights have in the file, so they load by path.
class Embedding(jarp.Module):
    weight: Float[Array, "rows width"] = jarp.array()


class Linear(jarp.Module):
    weight: Float[Array, "inputs outputs"] = jarp.array()
    bias: Float[Array, " outputs"] = jarp.array()

    def __call__(self, x):
        return x @ self.weight + self.bias


class LayerNorm(jarp.Module):
    weight: Float[Array, " width"] = jarp.array()
    bias: Float[Array, " width"] = jarp.array()
    epsilon: float = jarp.static()

    def __call__(self, x):
        x = x - x.mean(-1, keepdims=True)
        x = x / jnp.sqrt(x.var(-1, keepdims=True) + self.epsilon)
        return x * self.weight + self.bias


class Attention(jarp.Module):
    c_attn: Callable  # not `Linear`, so that an adapter can take its place
    c_proj: Callable
    heads: int = jarp.static()

    def __call__(self, x):
        q, k, v = self.c_attn(x).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        z = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        z = trace.checkpoint(z, key="z")  # tokens, heads, size
        return self.c_proj(z.reshape(x.shape))


class MLP(jarp.Module):
    c_fc: Linear
    c_proj: Linear

    def __call__(self, x):
        return self.c_proj(jax.nn.gelu(self.c_fc(x), approximate=True))


class Block(jarp.Module):
    ln_1: LayerNorm
    attn: Attention
    ln_2: LayerNorm
    mlp: MLP

    def __call__(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(jarp.Module):
    wte: Embedding
    wpe: Embedding
    h: jarp.Batch[Block, " layers"]
    ln_f: LayerNorm

    @jarp.typed
    def __call__(self, tokens: Int[Array, " n"]) -> Float[Array, "n words"]:
        x = self.wte.weight[tokens] + self.wpe.weight[: len(tokens)]
        x, _ = jarp.lax.scan(lambda x, block: (block(x), None), x, self.h)
        return self.ln_f(x) @ self.wte.weight.T


def load(file, config):
    """Read a GPT-2 from its safetensors file, given its `config.json` as a dict."""

    def blank(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    def linear(inputs, outputs):
        return Linear(blank(inputs, outputs), blank(outputs))

    width = config["n_embd"]
    norm = LayerNorm(blank(width), blank(width), config["layer_norm_epsilon"])
    attn = Attention(linear(width, 3 * width), linear(width, width), config["n_head"])
    mlp = MLP(linear(width, 4 * width), linear(4 * width, width))
    like = {
        "wte": Embedding(blank(config["vocab_size"], width)),
        "wpe": Embedding(blank(config["n_positions"], width)),
        "h": [Block(norm, attn, norm, mlp)] * config["n_layer"],
        "ln_f": norm,
    }
    state = {
        name.removeprefix("transformer."): value
        for name, value in load_file(file).items()
        if not name.endswith(".attn.bias")  # a causal mask, not a weight
    }
    parts = jarp.load_state_dict(like, state)
    return GPT2(h=jarp.tree.stack(parts.pop("h")), **parts)


def pretrained():
    """DistilGPT-2 and its tokenizer, downloaded on first use."""
    # Imported here, so that the model above can be used without them.
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
    model = load(hf_hub_download(REPOSITORY, "model.safetensors"), config)
    return model, Tokenizer.from_pretrained(REPOSITORY).compile()


def score(model, tokens, word):
    """The log-probability that `word` comes next."""
    return jax.nn.log_softmax(model(tokens)[-1])[word]


@jarp.filter_jit
def attribution(model, tokens, word):
    """What silencing each head would do to the score, to first order."""
    run = trace.capture(trace.grad(score, "z"), "z")
    gradients, values = run(model, tokens, word)
    return -jnp.einsum("lths,lths->lh", gradients["z"], values["z"])


@jarp.filter_jit
def exact_effects(model, tokens, word):
    """What silencing each head does to the score, from one run for each."""

    def without(layer, head):
        def silence(z, n):
            return jnp.where(n == layer, z.at[:, head].set(0), z)

        return trace.patch(score, {"z": silence})(model, tokens, word)

    grid = jnp.indices((len(model.h.ln_1.weight), model.h.attn.heads))
    # One layer's heads at a time, to save memory.
    scores = jarp.lax.map(lambda row: jax.vmap(without)(*row), tuple(grid))
    return scores - score(model, tokens, word)


def draw(panels, title, file):
    import matplotlib.pyplot as plt

    limit = max(abs(values).max() for values in panels.values())
    figure, axes = plt.subplots(1, 2, figsize=(11, 3.2), layout="constrained")
    for ax, (name, values) in zip(axes, panels.items(), strict=True):
        image = ax.imshow(values, cmap="RdBu", vmin=-limit, vmax=limit, origin="lower")
        layers, heads = map(range, values.shape)
        ax.set(title=name, xlabel="head", xticks=heads, ylabel="layer", yticks=layers)
    figure.colorbar(image, ax=axes, label="change in log-probability", shrink=0.9)
    figure.suptitle(title, parse_math=False)
    figure.savefig(file, dpi=150)


def main(prompt=PROMPT):
    model, tokenizer = pretrained()
    tokens = jnp.array(tokenizer.encode(prompt).ids)

    chances, words = jax.lax.top_k(jax.nn.softmax(model(tokens)[-1]), 5)
    texts = [tokenizer.decode([word]) for word in words.tolist()]
    print(prompt, "...")
    for chance, text in zip(chances, texts, strict=True):
        print(f"{chance:7.1%}  {text!r}")

    estimate = attribution(model, tokens, words[0])
    exact = exact_effects(model, tokens, words[0])
    print("Correlation of attribution and exact effect:")
    for layer, pair in enumerate(zip(estimate, exact, strict=True)):
        print(f"{jnp.corrcoef(*pair)[0, 1]:7.2f}  layer {layer}")

    panels = {
        "Attribution: trace.grad, one backward pass": estimate,
        f"Exact effect: trace.patch, {exact.size} runs": exact,
    }
    draw(panels, f"Silencing one head: {prompt!r} → {texts[0]!r}", "gpt2_heads.png")
    print("Saved gpt2_heads.png")


if __name__ == "__main__":
    main(*sys.argv[1:])
