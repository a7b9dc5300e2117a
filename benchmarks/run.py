"""Print every benchmark as a row of a table. Name groups to run only those."""

import platform
import statistics
import sys

import calls
import contexts
import control_flow
import fitting
import flat
import jax
import large
import paths
import training
from timing import HEADER, cold, report


def importing():
    dependencies = "import beartype, equinox, jax, jaxtyping, numpy, optree"
    pairs = [cold("", "import jarp_eqx") + cold("", dependencies) for _ in range(11)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    report("`import jarp_eqx`", ours, {"its dependencies": theirs})


GROUPS = {
    "calls": [calls.filter_jit, calls.donation, calls.numpy_batch, calls.classes],
    "optimizer": [
        training.optimizer_step,
        training.frozen_rows,
        training.optimizer_trace,
    ],
    "parameters": [training.training_step, training.many_leaves],
    "fit": [
        fitting.first_fit,
        fitting.long_fit,
        fitting.many_fits,
        fitting.chunks,
        fitting.ode,
        fitting.large_fit,
    ],
    "nist": [fitting.nist_starts],
    "ravel": [flat.warm_calls, flat.many_leaves],
    "large": [
        large.bounded_vectors,
        large.few_bounds,
        large.entry_mask,
        large.left_alone,
    ],
    "paths": [paths.by_path, paths.many_rules, paths.batches],
    "lax": [
        control_flow.eager_calls,
        control_flow.carried_module,
        control_flow.large_carries,
        control_flow.first_true_index,
    ],
    "trace": [
        contexts.inactive,
        contexts.capturing,
        contexts.collecting,
        contexts.many_blocks,
    ],
    "import": [importing],
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        sys.exit(f"Unknown group {min(unknown)!r}; the groups are {', '.join(GROUPS)}.")
    device = jax.devices()[0].device_kind
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {device}\n")
    print(HEADER)
    for group in sys.argv[1:] or GROUPS:
        for benchmark in GROUPS[group]:
            benchmark()
