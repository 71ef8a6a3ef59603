"""Finds the course's notebooks and data, copies them for a learner, and runs a notebook."""

import filecmp
import os
import shutil
from pathlib import Path

import nbformat
from nbclient import NotebookClient

PACKAGE = Path(__file__).parents[1]
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def shipped(folder: str) -> Path:
    """The folder `notebooks` or `data`: a checkout's, or else the copy that the wheel carries."""
    carried = PACKAGE / "course"
    return (carried if carried.is_dir() else PACKAGE.parent) / folder


def notebooks() -> list[Path]:
    return sorted(shipped("notebooks").glob("*.ipynb"))


def copy_to(folder: Path) -> list[Path]:
    """Copy the notebooks that `folder` lacks. Returns those there that differ from the course's."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = []
    for notebook in notebooks():
        copy = folder / notebook.name
        if not copy.exists():
            shutil.copyfile(notebook, copy)
        elif not filecmp.cmp(notebook, copy, shallow=False):
            kept.append(copy)
    return kept


def execute(path: Path, **environment: str) -> nbformat.NotebookNode:
    """Run a notebook in a fresh kernel. Widgets' outputs keep only their still picture."""
    notebook: nbformat.NotebookNode = nbformat.read(path, as_version=4)
    client = NotebookClient(notebook, store_widget_state=False, record_timing=False)
    client.execute(env=os.environ | environment)
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop(WIDGET_VIEW, None)
    return notebook


def refresh_outputs() -> None:
    """Store interpreter mode's outputs in the course's notebooks."""
    for path in notebooks():
        nbformat.write(execute(path, GPULAB_MODE="interpreter"), path)
