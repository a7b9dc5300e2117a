"""The ResNet example, with narrow random weights under PyTorch's names."""

import runpy
import types

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.flax import save_file
from safetensors.numpy import load_file
from support import ROOT, assert_same

import jarp_eqx as jarp

resnet = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "resnet.py")))

WIDTH, CLASSES = 2, 7
BLOCKS = [f"layer{stage}.{block}" for stage in (1, 2, 3, 4) for block in (0, 1)]
NARROWING = ["layer2.0", "layer3.0", "layer4.0"]  # these halve the image


@pytest.fixture(scope="module")
def weights():
    """The names and layouts are those in the file of `timm/resnet18.a1_in1k`."""
    random, arrays = np.random.default_rng(0), {}

    def add(conv, norm, outputs, inputs, size):
        spread = (2 / inputs) ** 0.5 / size
        arrays[f"{conv}.weight"] = random.normal(
            0, spread, (outputs, inputs, size, size)
        )
        for name in ("weight", "running_var"):
            arrays[f"{norm}.{name}"] = random.uniform(0.5, 1.5, outputs)
        for name in ("bias", "running_mean"):
            arrays[f"{norm}.{name}"] = random.normal(0, 0.2, outputs)

    add("conv1", "bn1", WIDTH, 3, 7)
    inputs = WIDTH
    for block in BLOCKS:
        outputs = 2 * inputs if block in NARROWING else inputs
        add(f"{block}.conv1", f"{block}.bn1", outputs, inputs, 3)
        add(f"{block}.conv2", f"{block}.bn2", outputs, outputs, 3)
        if block in NARROWING:
            add(f"{block}.downsample.0", f"{block}.downsample.1", outputs, inputs, 1)
        inputs = outputs
    arrays["fc.weight"] = random.normal(0, 0.3, (CLASSES, inputs))
    arrays["fc.bias"] = random.normal(0, 0.3, CLASSES)
    # So few batches that Equinox's correction of the statistics would show.
    counts = {
        name.replace("running_var", "num_batches_tracked"): np.array(3)
        for name in arrays
        if name.endswith("running_var")
    }
    return {name: x.astype(np.float32) for name, x in arrays.items()} | counts


def numpy_logits(weights, image):
    """ResNet-18 in evaluation mode, in float64."""
    w = {name: x.astype(float) for name, x in weights.items()}

    def windows(x, size, stride, fill):
        pad = size // 2
        x = np.pad(x, [(0, 0), (pad, pad), (pad, pad)], constant_values=fill)
        return sliding_window_view(x, (size, size), (1, 2))[:, ::stride, ::stride]

    def layer(conv, norm, x, stride):
        kernel = w[f"{conv}.weight"]
        x = np.einsum(
            "iyxab,oiab->yxo", windows(x, kernel.shape[-1], stride, 0), kernel
        )
        x = (x - w[f"{norm}.running_mean"]) / np.sqrt(w[f"{norm}.running_var"] + 1e-5)
        return (x * w[f"{norm}.weight"] + w[f"{norm}.bias"]).transpose(2, 0, 1)

    x = layer("conv1", "bn1", image, 2).clip(0)
    x = windows(x, 3, 2, -np.inf).max(axis=(3, 4))
    for block in BLOCKS:
        stride = 2 if block in NARROWING else 1
        y = layer(f"{block}.conv1", f"{block}.bn1", x, stride).clip(0)
        y = layer(f"{block}.conv2", f"{block}.bn2", y, 1)
        if block in NARROWING:
            x = layer(f"{block}.downsample.0", f"{block}.downsample.1", x, stride)
        x = (x + y).clip(0)
    return w["fc.weight"] @ x.mean(axis=(1, 2)) + w["fc.bias"]


@pytest.fixture(scope="module")
def loaded(weights):
    return resnet.load(weights)


def test_each_array_goes_to_the_layer_that_pytorch_names(weights, loaded):
    model, stats = loaded
    assert len(weights) == 122  # as in the real file
    for name, expected in weights.items():
        *steps, field = name.split(".")
        layer = model
        for step in steps:
            layer = layer[int(step)] if step.isdigit() else getattr(layer, step)
        if field.startswith("running"):
            mean, variance = stats.get(layer.batch_state_index)
            assert_same(mean if field == "running_mean" else variance, expected)
        elif field != "num_batches_tracked":
            assert_same(getattr(layer, field), expected)


def test_logits_are_those_of_numpy(weights, loaded):
    model, stats = loaded
    images = np.random.default_rng(1).normal(size=(2, 3, 40, 35)).astype(np.float32)
    forward = eqx.filter_jit(resnet.logits_of)
    logits, _ = forward(eqx.nn.inference_mode(model), stats, images)
    expected = [numpy_logits(weights, image) for image in images]
    assert abs(expected[0] - expected[1]).max() > 0.01
    np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_a_file_without_running_statistics_is_refused(weights):
    without = {k: x for k, x in weights.items() if k != "layer3.1.bn2.running_var"}
    with pytest.raises(ValueError, match=r"layer3\.1\.bn2\.batch_state_index\.1: miss"):
        resnet.load(without)


def test_only_the_weights_of_late_convolutions_and_the_head_decay(loaded):
    model = resnet.for_finetuning(loaded[0], jax.random.key(0))
    optim = resnet.make_optimizer()
    zeros = jax.tree.map(np.zeros_like, eqx.filter(model, eqx.is_array))
    updates, _ = eqx.filter_jit(optim.update)(zeros, optim.init(model), model)
    by_path = jarp.tree.find(updates, eqx.is_array)
    moved = {path for path, update in by_path.items() if np.any(np.asarray(update))}
    expected = {f"{block}.conv{n}.weight" for block in BLOCKS[4:] for n in (1, 2)}
    expected |= {f"{block}.downsample.0.weight" for block in NARROWING[1:]}
    assert moved == expected | {"fc.weight"}


def test_training_spares_the_frozen_stages_and_resumes_bit_for_bit(loaded, tmp_path):
    body, stats = loaded
    images = np.random.default_rng(2).normal(size=(40, 3, 8, 8)).astype(np.float32)
    data = images, np.arange(40, dtype=np.int32) % 10
    model, other = (resnet.for_finetuning(body, jax.random.key(n)) for n in (0, 1))
    optim = resnet.make_optimizer()

    run = resnet.train(resnet.start(model, stats, optim), optim, *data, until=2)
    save_file(jarp.state_dict(run), tmp_path / "run")
    run = resnet.train(run, optim, *data, until=4)
    like = resnet.start(other, stats, optim)
    resumed = jarp.load_state_dict(like, load_file(tmp_path / "run"))
    assert_same(resnet.train(resumed, optim, *data, until=4), run)

    for before, after in ((model, run["model"]), (stats, run["stats"])):
        old, new = (jarp.tree.find(tree, eqx.is_array) for tree in (before, after))
        changed = {k.split(".")[0] for k in old if not np.array_equal(old[k], new[k])}
        assert changed - {"fc"} == {"layer3", "layer4"}
    assert run["model"].fc != model.fc
