"""Teach DistilGPT-2 the style of a lighthouse log, with LoRA.

    uv run --group gpt2 examples/finetune.py

The first run downloads 350 MB of weights. Only the adapters are trained, and only
they are saved, to `adapters.safetensors`. `load_adapters` puts them on the model again.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from gpt2 import pretrained
from jaxtyping import Array, Float
from safetensors.flax import save_file
from safetensors.numpy import load_file
from tqdm import tqdm

import jarp_eqx as jarp

STEPS, BATCH, LENGTH, RANK, ALPHA = 60, 4, 40, 8, 8.0
ADAPTERS, FILE = "**.lora_*", "adapters.safetensors"
PROMPT = "Day 31."
# Written for this example. The last lines are held out.
LOG = """\
Day 1. Wind from the west, and a low swell. I lit the lamp at dusk. All is well.
Day 2. Fog until noon. I wound the clockwork and sounded the horn. All is well.
Day 3. Wind from the north, with sleet. I cleaned the lens twice. All is well.
Day 4. Calm, and very clear. Two schooners passed to the south. All is well.
Day 5. Wind from the east, and a heavy sea. I lit the lamp early. All is well.
Day 6. Rain all day. I carried oil up the stairs and trimmed the wick. All is well.
Day 7. Wind from the south, and warm. The supply boat brought flour. All is well.
Day 8. Fog again. A steamer answered the horn at midnight. All is well.
Day 9. A gale from the west. Spray reached the gallery, but the lamp held. All is well.
Day 10. Calm after the gale. I mended the rail and polished the brass. All is well.
Day 11. Wind from the north, and frost. I scraped ice from the glass. All is well.
Day 12. Clear, with a long swell. Seals lay on the lower rock. All is well.
Day 13. Wind from the east, with snow. I lit the lamp at three. All is well.
Day 14. Rain, then sun. I painted the door and counted the oil. All is well.
Day 15. Wind from the south, and haze. A barque passed to the north. All is well.
Day 16. Fog from dawn. I sounded the horn and wound the clockwork. All is well.
Day 17. Wind from the west, with rain. I cleaned the glass at dawn. All is well.
Day 18. Calm, and cold. The supply boat brought oil and letters. All is well.
""".splitlines(keepends=True)
HELD_OUT = 2


class LoRA(jarp.Module):
    base: Callable = jarp.field(trainable=False)
    lora_a: Float[Array, "*layers inputs rank"] = jarp.array()
    lora_b: Float[Array, "*layers rank outputs"] = jarp.array()
    alpha: float = jarp.static()

    def __call__(self, x):
        scale = self.alpha / self.lora_a.shape[-1]
        return self.base(x) + scale * (x @ self.lora_a @ self.lora_b)


def with_adapters(model, key, alpha=ALPHA):
    """The same model, sharing its weights, with an adapter on each attention matrix."""
    adapters = {}
    for path, base in jarp.tree.find(model, "h.attn.c_*").items():
        key, own = jax.random.split(key)
        layers, inputs, outputs = base.weight.shape
        a = jax.random.normal(own, (layers, inputs, RANK)) / inputs**0.5
        adapters[path] = LoRA(base, a, jnp.zeros((layers, RANK, outputs)), alpha)
    return jarp.replace(model, adapters)


def save_adapters(model, file):
    """The file also records `alpha`, without which the adapters mean something else."""
    save_file(jarp.state_dict(model, select=ADAPTERS), file)


def load_adapters(base, file, alpha=ALPHA):
    """The base model with saved adapters. It raises if they had another `alpha`."""
    like = with_adapters(base, jax.random.key(0), alpha)
    return jarp.load_state_dict(like, load_file(file), select=ADAPTERS)


@jax.jit
def loss(params, build, batch):
    logits = jax.vmap(build(params))(batch[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()


def train(params, build, batches):
    optimiser = optax.adam(optax.cosine_decay_schedule(5e-3, STEPS))

    # A step on the whole model, as with jarp.optimizer, would return a copy of the base
    # weights. Here `build` holds them, and as an argument it is not compiled in.
    @jax.jit
    def step(params, state, build, batch):
        grads = jax.grad(loss)(params, build, batch)
        updates, state = optimiser.update(grads, state)
        return optax.apply_updates(params, updates), state

    state = optimiser.init(params)
    for batch in batches:
        jax.block_until_ready(params)  # or the progress bar would run far ahead
        params, state = step(params, state, build, batch)
    return params


@jarp.filter_jit
def continued(model, tokens, count):
    """The tokens, and after them the likeliest next one, `count` times."""

    def add(at, tokens):
        return tokens.at[at].set(model(tokens)[at - 1].argmax())

    return jarp.fori_loop(
        len(tokens), len(tokens) + count, add, jnp.pad(tokens, (0, count))
    )


def main():
    base, tokenizer = pretrained()
    text, held_out, prompt = (
        np.array(tokenizer.encode("".join(lines)).ids, np.int32)
        for lines in (LOG[:-HELD_OUT], LOG[-HELD_OUT:], [PROMPT])
    )
    model = with_adapters(base, jax.random.key(0))
    params, build = jarp.parameters(model, select=ADAPTERS)
    trained, fixed = (sum(x.size for x in jax.tree.leaves(t)) for t in (params, build))
    print(f"Training {trained:,} numbers beside {fixed:,} fixed ones.")

    def report(when, params):
        sample = tokenizer.decode(continued(build(params), prompt, 24).tolist())
        print(f"{when}: held-out loss {loss(params, build, held_out[None]):.2f}")
        print(f"  {sample!r}")

    report("Before", params)
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(STEPS, BATCH))
    batches = text[starts[..., None] + np.arange(LENGTH + 1)]
    params = train(params, build, tqdm(batches, unit="step"))
    report("After", params)
    save_adapters(build(params), FILE)
    print(f"Saved {FILE}")


if __name__ == "__main__":
    main()
