"""Lose each bet on a dependency, as a later release might make us lose it."""

import ast
import dataclasses
import re
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import ROOT, run_python

import jarp_eqx as jarp
from jarp_eqx import _internals


@pytest.fixture(autouse=True)
def first_use():
    probes = [x for x in vars(_internals).values() if hasattr(x, "cache_clear")]
    for probe in probes:
        probe.cache_clear()
    yield
    for probe in probes:
        probe.cache_clear()


def test_no_other_file_reads_frames_or_private_state():
    fragile = (
        r"_getframe|currentframe|walk_stack|f_back|f_locals|co_qualname|_cached|_trace"
        r"|co_name|name_stack|traced_for|requires_low"
    )
    found = {
        path.name
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and re.fullmatch(fragile, node.attr)
    }
    assert found == {"_internals.py"}


def test_cpython_renames_the_function_that_writes_dataclass_methods():
    result = run_python("""
        import dataclasses

        def renamed(text, names, own):
            exec(text.replace("__create_fn__", "_build"), names, own)
            own["__create_fn__"] = own["_build"]

        dataclasses.exec = renamed
        import jarp_eqx as jarp

        C = dataclasses.make_dataclass("C", ["x"], frozen=True)
        print(C.__eq__.__code__.co_qualname, *jarp.tree.diff(C(1), C(1.0)))
    """)
    assert result.stdout == "_build.<locals>.__eq__ x: metadata differs, 1 vs 1.0\n"


def test_cpython_names_generated_methods_as_written_ones(monkeypatch):
    original = dataclasses.dataclass

    def dataclass(cls):
        method = original(cls).__eq__
        method.__code__ = method.__code__.replace(co_qualname=f"{cls.__name__}.__eq__")
        return cls

    monkeypatch.setattr(dataclasses, "dataclass", dataclass)
    with pytest.warns(RuntimeWarning, match=r"version of Python.*C\(1\.0\)"):
        _internals.is_generated(dataclass)


@pytest.fixture
def renamed_traces():
    names = {cls: cls.__name__ for cls in _internals._trace_classes()}
    _internals._trace_classes.cache_clear()
    for cls in names:
        cls.__name__ = "Renamed"
    yield
    for cls, name in names.items():
        cls.__name__ = name


def test_jax_renames_its_traces(renamed_traces):
    seen = []

    def note(x):
        seen.append((_internals.is_tracing(), _internals.is_staging()))
        return x

    for f in (note, jax.vmap(note), jax.jit(jax.vmap(note))):
        f(jnp.ones(1))
    assert seen == [(False, False), (True, False), (True, True)]


def test_jax_hides_the_enclosing_traces(monkeypatch):
    innermost = lambda: [_internals.current_trace()]  # noqa: E731
    monkeypatch.setattr(_internals, "_active_traces", innermost)
    with pytest.warns(RuntimeWarning, match="version of JAX"):
        jarp.cond(True, jnp.sin, jnp.cos, 1.0)


def collect_one():
    with jarp.trace.collect() as got:
        jarp.trace.checkpoint(jnp.ones(()), key="h")
    return got


@pytest.fixture
def rename(monkeypatch):
    """Give one of JAX's functions another name on the stack, if this JAX has it."""

    def rename(name):
        modules = [m for n, m in list(sys.modules.items()) if n.startswith("jax.")]
        for function in {vars(module).get(name) for module in modules} - {None}:
            code = function.__code__.replace(co_name="renamed", co_qualname="renamed")
            monkeypatch.setattr(function, "__code__", code)

    return rename


@pytest.mark.parametrize("name", [*sorted(_internals._HOISTERS), "remat_partial_eval"])
def test_jax_renames_a_function_that_hoists_from_a_scan(rename, name):
    rename(name)
    if jax.__version_info__ < (0, 12, 2):  # later ones hoist nothing
        with pytest.warns(RuntimeWarning, match="version of JAX.*met too seldom"):
            collect_one()
        return

    @jax.grad
    @jax.checkpoint
    def f(w):
        step = lambda c, _: (c * jarp.trace.checkpoint(w, key="h"), None)  # noqa: E731
        return jax.lax.scan(step, w, length=3)[0]

    assert jarp.trace.capture(f)(2.0)[1]["h"].tolist() == [2, 2, 2]


def test_jax_renames_the_functions_that_repeat_for_remat3(rename):
    rename("remat_transform")
    rename("_f_rem")
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", True)
    try:
        with pytest.warns(RuntimeWarning, match="jax_remat3 on.*too often"):
            collect_one()
    finally:
        jax.config.update("jax_remat3", before)


def test_jax_renames_its_backward_pass(rename):
    rename("backward_pass3")
    with pytest.warns(RuntimeWarning, match="inject may not notice"):
        assert not _internals.is_in_backward_pass()


def test_jax_batches_a_branch_despite_our_effect(monkeypatch):
    from jarp_eqx.trace import _primitive

    monkeypatch.setattr(_primitive, "NO_BATCHED_BRANCH", _primitive.UNORDERED_EFFECT)
    with pytest.warns(RuntimeWarning, match="version of JAX.*too often"):
        assert collect_one() == {"h": [1]}


@pytest.mark.parametrize("label", [None, "loop"])
def test_jax_labels_a_loop_condition_as_its_body(monkeypatch, label):
    monkeypatch.setattr(_internals, "staged_for", lambda: label)
    with pytest.warns(RuntimeWarning, match="batched while_loop miscount"):
        assert not _internals.is_in_while_condition()


def test_jax_copies_the_names_of_scopes(monkeypatch):
    original = jax.named_scope
    monkeypatch.setattr(jax, "named_scope", lambda name: original("".join(name)))
    with pytest.warns(RuntimeWarning, match="tagged may find no tags"):
        list(jarp.trace.tagged(jax.make_jaxpr(jnp.sin)(1.0)))


def test_equinox_looks_for_flags_in_another_way(monkeypatch):
    class Gate(jarp.Module):
        inference: bool = jarp.static()

    monkeypatch.setattr(eqx.nn, "inference_mode", eval("lambda tree, value: tree", {}))
    with pytest.warns(RuntimeWarning, match="inference_mode may skip"):
        assert Gate(True).inference
