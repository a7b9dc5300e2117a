"""Run every example in the README, the manual and the docstrings as a test."""

import doctest
import gc
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Array, Float
from sybil import Sybil
from sybil.parsers import markdown, rest

import jarp_eqx as jarp


def pytest_addoption(parser):
    parser.addoption(
        "--default-backend",
        action="store_true",
        help="run on JAX's default backend, such as a GPU, and not on the CPU",
    )


def pytest_configure(config):
    # Tests that need several devices take these, whichever backend is the default.
    jax.config.update("jax_num_cpu_devices", 8)
    if config.getoption("--default-backend"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the workers share it
        jax.config.update("jax_default_matmul_precision", "highest")
    else:
        os.environ["JAX_PLATFORMS"] = "cpu"  # for the processes that tests start
        jax.config.update("jax_platforms", "cpu")
        os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


def pytest_runtest_setup(item):
    """Compile quickly, since tests make thousands of tiny programs and run most once.

    XLA's optimisations can change the last bit of a result. So they are on for the
    manual, and for every test if the variable is 0.
    """
    is_quick = os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "1"
    is_manual = item.path.suffix == ".md"
    jax.config.update("jax_disable_most_optimizations", is_quick and not is_manual)


@pytest.fixture(autouse=True, scope="module")
def freeze_earlier_objects():
    """Spare each garbage collection a walk through JAX's caches of earlier tests."""
    gc.collect()
    gc.freeze()


def _docstring_names(namespace):
    namespace.update(
        jarp=jarp, eqx=eqx, jax=jax, jnp=jnp, np=np, Array=Array, Float=Float
    )


pytest_collect_file = (
    Sybil(
        [rest.DocTestParser(doctest.ELLIPSIS)],
        path="src",
        patterns=["*.py"],
        setup=_docstring_names,
    )
    + Sybil(
        [markdown.PythonCodeBlockParser(doctest_optionflags=doctest.ELLIPSIS)],
        patterns=["README.md", "docs/*.md"],
    )
).pytest()
