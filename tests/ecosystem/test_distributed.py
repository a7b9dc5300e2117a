"""A sharded model in two processes of two devices each, against one device."""

import os
import pickle
import runpy
import socket
import subprocess
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
from support import assert_same

SCRIPT = Path(__file__).with_name("distributed_worker.py")
TIMEOUT = 180

worker = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic to a proxy.
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    env["PYTHONPATH"] = str(SCRIPT.parent.parent)
    logs, processes = [folder / f"{rank}.log" for rank in (0, 1)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-Werror", SCRIPT, str(rank), str(port), folder]
            with log.open("w") as out:
                process = subprocess.Popen(command, env=env, stdout=out, stderr=out)
            processes.append(process)
        # Stop at the first failure, since the other process would wait for its peer.
        deadline = time.monotonic() + TIMEOUT
        while time.monotonic() < deadline:
            codes = [process.poll() for process in processes]
            if any(codes) or None not in codes:
                break
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert codes == [0, 0], "\n".join(log.read_text() for log in logs)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in (0, 1)]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return worker.work(*worker.problem(), tmp_path_factory.mktemp("one") / "checkpoint")


@pytest.mark.parametrize(
    "name",
    [
        "step",
        "ravel",
        "unravel",
        "structure",
        "unconstrain",
        "donation",
        "capture",
        "orbax",
        "parameters",
    ],
)
def test_equal_to_one_process(reports, alone, name):
    for report in reports:
        assert_same(report["results"][name], worker.gather(alone[name]), rtol=1e-5)


def test_each_process_holds_half(reports):
    for report in reports:
        assert report["local rows"] == {
            "step": [4, 4, 4],
            "capture": [6],
            "orbax": [4, 4, 4],
        }


def test_the_step_moves_only_the_trainable_fields(reports):
    model, _ = worker.problem()
    for report in reports:
        weight, gain, offset, _ = report["results"]["step"]
        assert not np.allclose(weight, model.weight)
        assert not np.allclose(gain, model.gain)
        np.testing.assert_array_equal(offset, model.offset)


def test_orbax_restores_the_trained_model_exactly(reports):
    for report in reports:
        *restored, rate = report["results"]["orbax"]
        assert_same(restored, report["results"]["step"][:-1])
        assert rate == 0.1


def test_both_refuse_a_value_that_one_holds(reports):
    for report in reports:
        auto, explicit = report["refusals"]
        assert auto == explicit
        assert auto.startswith("Model.gain[7] is 3.0, which is outside its bounds")
