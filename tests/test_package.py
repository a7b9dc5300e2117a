import ast
import os
import re

import jax
import pytest
from support import ROOT, run_python

import jarp_eqx as jarp

SOURCE = ROOT / "src" / "jarp_eqx"

PUBLIC = {
    jarp: """
        Batch Builder
        FallbackWarning Module Structure Uncertainty array auto composite cond define
        derived fallback_jit
        field filter_checkpoint filter_eval_shape filter_grad filter_hessian
        filter_jacfwd filter_jacrev filter_jit filter_jvp filter_make_jaxpr
        filter_value_and_grad filter_vjp filter_vmap filtered first_true_index
        fit fori_loop frozen frozen_static lax load_state_dict optimizer options
        parameters partial ravel replace set_options
        state_dict static switch trace tree typed uncertainty while_loop
    """,
    jarp.lax: "cond first_true_index fori_loop map scan switch while_loop",
    jarp.trace: """
        capture checkpoint collect fold grad inject memoize override patch tag tagged
    """,
    jarp.tree: """
        combine describe diff find is_data label mask partition select stack take
        unstack where
    """,
}

# A layer imports only from itself and from those after it.
LAYERS = """
    __init__ _pickled_names trace _fitting _parameters _saving
    lax _transforms _ravel _classes _typecheck tree _paths _constraints _partition
    _text _options _internals
""".split()  # noqa: SIM905


@pytest.mark.parametrize("module", PUBLIC, ids=lambda module: module.__name__)
def test_public_names(module):
    visible = [name for name in dir(module) if not name.startswith("_")]
    assert sorted(module.__all__) == visible == PUBLIC[module].split()


def test_the_version_is_the_newest_in_the_changelog():
    headings = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)
    assert headings[0] == jarp.__version__


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down_the_layers():
    edges = {
        (path.relative_to(SOURCE).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in SOURCE.rglob("*.py")
        for name in imports(path)
        if name.startswith("jarp_eqx.")
    }
    assert ("lax", "_transforms") in edges
    assert [(a, b) for a, b in edges if LAYERS.index(a) > LAYERS.index(b)] == []


def test_no_private_module_of_a_dependency_is_imported():
    private = [
        name
        for path in SOURCE.rglob("*.py")
        for name in imports(path)
        if re.match(r"(?!jarp_eqx).*\._", name)
    ]
    assert private == ["equinox._module._module._ModuleMeta"]  # for type checkers only


def test_importing_starts_no_backend_and_loads_no_unstable_interface():
    result = run_python("""
        import sys, jax, jarp_eqx
        jax.config.update("jax_num_cpu_devices", 3)  # refused if a backend has started
        print(len(jax.devices("cpu")), "beartype" in sys.modules)
        print(*(name for name in sys.modules if name.startswith("jarp_eqx")))
    """)
    devices, has_beartype, *loaded = result.stdout.split()
    assert (devices, has_beartype) == ("3", "False")
    assert "jarp_eqx.trace" in loaded
    assert not [name for name in loaded if name.endswith("_primitive")]


def test_the_digits_example():
    example = ROOT / "examples" / "digits.py"
    result = run_python(
        f"import runpy; runpy.run_path({str(example)!r}, None, '__main__')"
    )
    assert float(result.stdout.split("held-out accuracy:")[1]) > 0.9


def test_the_suite_is_on_the_cpu_unless_it_is_told_otherwise(pytestconfig):
    is_pinned = jax.config.jax_platforms == os.environ.get("JAX_PLATFORMS") == "cpu"
    assert is_pinned or pytestconfig.getoption("--default-backend")
