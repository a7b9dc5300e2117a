import ast
import graphlib

from support import ROOT


def imported_modules(path):
    nodes = ast.walk(ast.parse(path.read_text()))
    return {node.module for node in nodes if isinstance(node, ast.ImportFrom)}


def test_the_modules_of_trace_form_no_circle_even_through_late_imports():
    paths = (ROOT / "src" / "jarp_eqx" / "trace").glob("*.py")
    graph = {f"jarp_eqx.trace.{path.stem}": imported_modules(path) for path in paths}
    assert any(name in graph for names in graph.values() for name in names)
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
