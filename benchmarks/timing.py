"""Time contenders side by side, and report each as a ratio."""

import os
import statistics
import subprocess
import sys
import textwrap
import time

import jax


def warm(contenders, rounds=101, seconds_per_round=0.02):
    """The median seconds per call, from rounds that interleave the contenders."""

    def run(fn, calls):
        start = time.perf_counter()
        for _ in range(calls):
            result = fn()
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = {}
    for name, fn in contenders.items():
        run(fn, 3)
        calls[name] = max(1, round(seconds_per_round / run(fn, 3)))
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, fn in contenders.items():
            samples[name].append(run(fn, calls[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def cold(setup, *statements):
    """The seconds that each statement takes the first time, in a new process."""
    lines = ["import time", textwrap.dedent(setup)]
    for statement in statements:
        lines += [
            "t = time.perf_counter()",
            statement,
            "print(time.perf_counter() - t)",
        ]
    # Let Python cache bytecode, as it does for an installed package.
    environment = {
        k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"
    }
    output = subprocess.check_output(
        [sys.executable, "-c", "\n".join(lines)], text=True, env=environment
    )
    return list(map(float, output.split()))


def _duration(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if seconds >= size or unit == "µs":
            return f"{seconds / size:.3g} {unit}"


HEADER = "| Case | Ours | Ratio |\n|---|--:|---|"


def report(case, ours, others, show=_duration):
    ratios = (f"**{ours / theirs:.3g}** {name}" for name, theirs in others.items())
    print(f"| {case} | {show(ours)} | {'; '.join(ratios)} |", flush=True)


def compare(case, contenders, **rounds):
    """Report `contenders["ours"]` against each of the others."""
    times = warm(contenders, **rounds)
    report(case, times.pop("ours"), times)


def growth(case, prepare, small, large, unit):
    """Report the call that `prepare(large)` gives against that of `prepare(small)`."""
    times = warm({n: prepare(n) for n in (small, large)}, 15, seconds_per_round=0.1)
    report(
        f"{case}, {large:,} {unit}", times[large], {f"{small:,} {unit}": times[small]}
    )
