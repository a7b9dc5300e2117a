"""Run every example in the README, the manual and the docstrings as a test."""

import doctest

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from sybil import Sybil
from sybil.parsers import markdown, rest

import jarp_eqx as jarp

# The manual and the ecosystem tests shard over these.
jax.config.update("jax_num_cpu_devices", 8)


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
