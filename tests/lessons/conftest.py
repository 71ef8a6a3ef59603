import ast

import nbformat
import pytest

from gpulab.lab import course


@pytest.fixture(scope="session")
def notebook_functions():
    """The syntax tree of each function that a notebook's cell defines, by name."""
    return {
        node.name: node
        for path in course.notebooks()
        for cell in nbformat.read(path, as_version=4).cells
        if cell.cell_type == "code"
        for node in ast.parse(cell.source).body
        if isinstance(node, ast.FunctionDef)
    }
