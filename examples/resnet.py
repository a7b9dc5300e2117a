"""Fine-tune ResNet-18 on scikit-learn's digits, starting from its PyTorch weights.

    uv run --group resnet examples/resnet.py

The first run downloads 47 MB of weights. Near the end of training, a checkpoint goes to
`resnet.safetensors`. A second run resumes from it, and must reach the very same bits.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from safetensors.flax import save_file
from safetensors.numpy import load_file
from tqdm import trange

import jarp_eqx as jarp

REPOSITORY = "timm/resnet18.a1_in1k"
CHECKPOINT = "resnet.safetensors"
FROZEN = ["conv1", "bn1", "layer1", "layer2"]
STEPS, SAVE_AT, BATCH, SIDE, CLASSES = 50, 45, 32, 32, 10
# Of each colour in ImageNet, which the weights were trained on.
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def conv(inputs, outputs, size, stride, key):
    return eqx.nn.Conv2d(
        inputs, outputs, size, stride, padding=size // 2, use_bias=False, key=key
    )


def norm(width):
    # This is what PyTorch calls a momentum of 0.1.
    return eqx.nn.BatchNorm(width, "batch", momentum=0.9, mode="batch")


# Fields have the names that the weights have in the file, so they load by path.
class Block(eqx.Module):
    conv1: eqx.nn.Conv2d
    bn1: eqx.nn.BatchNorm
    conv2: eqx.nn.Conv2d
    bn2: eqx.nn.BatchNorm
    downsample: tuple[eqx.nn.Conv2d, eqx.nn.BatchNorm] | None

    def __init__(self, inputs, outputs, key):
        keys = jax.random.split(key, 3)
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, keys[0]), norm(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, keys[1]), norm(outputs)
        self.downsample = None
        if stride != 1:
            self.downsample = conv(inputs, outputs, 1, stride, keys[2]), norm(outputs)

    def __call__(self, x, state):
        y, state = self.bn1(self.conv1(x), state)
        y, state = self.bn2(self.conv2(jax.nn.relu(y)), state)
        if self.downsample is not None:
            project, normalise = self.downsample
            x, state = normalise(project(x), state)
        return jax.nn.relu(x + y), state


def stage(inputs, outputs, key):
    first, second = jax.random.split(key)
    return [Block(inputs, outputs, first), Block(outputs, outputs, second)]


class ResNet(eqx.Module):
    conv1: eqx.nn.Conv2d
    bn1: eqx.nn.BatchNorm
    layer1: list[Block]
    layer2: list[Block]
    layer3: list[Block]
    layer4: list[Block]
    fc: eqx.nn.Linear

    def __init__(self, classes, width, key):
        keys = jax.random.split(key, 6)
        self.conv1, self.bn1 = conv(3, width, 7, 2, keys[0]), norm(width)
        self.layer1 = stage(width, width, keys[1])
        self.layer2 = stage(width, 2 * width, keys[2])
        self.layer3 = stage(2 * width, 4 * width, keys[3])
        self.layer4 = stage(4 * width, 8 * width, keys[4])
        self.fc = eqx.nn.Linear(8 * width, classes, key=keys[5])

    def __call__(self, image, state):
        x, state = self.bn1(self.conv1(image), state)
        x = eqx.nn.MaxPool2d(3, stride=2, padding=1)(jax.nn.relu(x))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x, state = block(x, state)
        return self.fc(x.mean(axis=(1, 2))), state


def renamed(weights):
    """PyTorch's arrays, under their keys in `{"model": model, "stats": state}`."""
    arrays = {}
    for name, value in weights.items():
        layer, _, field = name.rpartition(".")
        if field == "running_mean":
            arrays[f"stats.{layer}.batch_state_index.0"] = value
        elif field == "running_var":
            arrays[f"stats.{layer}.batch_state_index.1"] = value
        elif field == "num_batches_tracked":
            # Equinox divides the statistics by 1 - momentum**count, and PyTorch does
            # not. After this many batches, that is a division by 1.
            arrays[f"stats.{layer}.batch_counter"] = np.array(10**6)
        else:
            arrays[f"model.{name}"] = value
    return arrays


def load(weights):
    """A ResNet-18 and its running statistics, from PyTorch's `state_dict`."""
    classes, width = len(weights["fc.weight"]), len(weights["conv1.weight"])
    make = eqx.nn.make_with_state(ResNet)
    model, stats = jarp.filter_eval_shape(make, classes, width, jax.random.key(0))
    loaded = jarp.load_state_dict({"model": model, "stats": stats}, renamed(weights))
    return loaded["model"], loaded["stats"]


def for_finetuning(model, key):
    """The model with a new head, and with fixed statistics in its frozen stages."""
    changes = {name: eqx.nn.inference_mode(getattr(model, name)) for name in FROZEN}
    changes["fc"] = eqx.nn.Linear(model.fc.in_features, CLASSES, key=key)
    return jarp.replace(model, changes)


def make_optimizer():
    adamw = optax.adamw(
        optax.cosine_decay_schedule(2e-3, STEPS),
        weight_decay=0.05,
        mask=lambda model: jarp.tree.mask(model, "**.weight", exclude=eqx.nn.BatchNorm),
    )
    return jarp.optimizer(adamw, exclude=FROZEN)


def start(model, stats, optim):
    """All that a checkpoint holds."""
    return {"model": model, "stats": stats, "optim": optim.init(model), "step": 0}


def logits_of(model, stats, images):
    batched = jax.vmap(model, (0, None), (0, None), axis_name="batch")
    return batched(images, stats)


@eqx.filter_jit
def step(optim, model, stats, state, images, labels):
    def loss_fn(model):
        logits, new_stats = logits_of(model, stats, images)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean(), new_stats

    (loss, stats), grads = eqx.filter_value_and_grad(loss_fn, has_aux=True)(model)
    updates, state = optim.update(grads, state, model)
    return eqx.apply_updates(model, updates), stats, state, loss


def train(run, optim, images, labels, until):
    """Continue a run up to the given step."""
    model, stats, state = run["model"], run["stats"], run["optim"]
    progress = trange(run["step"], until, initial=run["step"], total=until, unit="step")
    for number in progress:
        # A batch depends only on the step's number, so a resumed run sees the same.
        rows = np.random.default_rng(number).choice(len(images), BATCH, replace=False)
        model, stats, state, loss = step(
            optim, model, stats, state, images[rows], labels[rows]
        )
        progress.set_postfix(loss=f"{loss:.3f}")
    return {"model": model, "stats": stats, "optim": state, "step": until}


@eqx.filter_jit
def accuracy(model, stats, images, labels):
    logits, _ = logits_of(eqx.nn.inference_mode(model), stats, images)
    return jnp.mean(logits.argmax(axis=1) == labels)


def digits():
    """Images as the weights expect them, and labels: to train on, and held out."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    data = load_digits()
    shape = len(data.images), 1, SIDE, SIDE
    grey = np.asarray(jax.image.resize(data.images[:, None] / 16, shape, "linear"))
    images, labels = (grey - MEAN) / STD, data.target.astype(np.int32)
    train_x, test_x, train_y, test_y = train_test_split(images, labels, random_state=0)
    return (train_x, train_y), (test_x, test_y)


def main():
    from huggingface_hub import hf_hub_download

    training, held_out = digits()
    body, stats = load(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
    model = for_finetuning(body, jax.random.key(0))
    optim = make_optimizer()
    print(f"Held-out accuracy before: {accuracy(model, stats, *held_out):.3f}")

    run = train(start(model, stats, optim), optim, *training, until=SAVE_AT)
    save_file(jarp.state_dict(run), CHECKPOINT)
    run = train(run, optim, *training, until=STEPS)
    print(f"Held-out accuracy: {accuracy(run['model'], run['stats'], *held_out):.3f}")

    print(f"Resuming from {CHECKPOINT}, in a model made with another seed.")
    like = start(for_finetuning(body, jax.random.key(1)), stats, optim)
    resumed = jarp.load_state_dict(like, load_file(CHECKPOINT))
    resumed = train(resumed, optim, *training, until=STEPS)
    if not eqx.tree_equal(resumed, run):
        raise SystemExit("The resumed run differs from the first.")
    print("The resumed run equals the first, bit for bit.")


if __name__ == "__main__":
    main()
