"""Most benchmarks need an NVIDIA card, so nothing else would notice that a change broke their imports."""

import ast
import importlib
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_what_it_imports_from_the_package_is_there(script):
    imports = [node for node in ast.walk(ast.parse(script.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
    wanted = [(node.module, name.name) for node in imports if "ov_mlir_ext" in node.module for name in node.names]
    assert not [(module, name) for module, name in wanted if not hasattr(importlib.import_module(module), name)]
