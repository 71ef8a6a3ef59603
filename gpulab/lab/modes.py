"""Picks the process's one mode: gpu, interpreter or reference."""

import os
import sys
import warnings
from typing import Any

import torch

from gpulab.kernels.backend import card, has_triton
from gpulab.lab.errors import LabError

OLDEST_GPU = (7, 5)
MODES = {
    "gpu": "Kernels are compiled for your GPU, and timings are measured now.",
    "interpreter": "Kernels run in Triton's interpreter, and timings come from recordings.",
    "reference": "Plain torch stands in for the kernels, and timings come from recordings.",
}

_active: str | None = None


def obstacle(mode: str) -> str | None:
    """Why this machine cannot have `mode`, if it cannot."""
    if mode != "reference" and not has_triton():
        return "Triton is not installed"
    if mode == "gpu" and not (torch.version.cuda and torch.cuda.is_available()):
        return "torch finds no CUDA GPU"
    if mode == "gpu" and card(torch.device("cuda")).capability < OLDEST_GPU:
        return "the GPU is older than a T4"
    return None


def activate() -> str:
    """Take the mode in GPULAB_MODE, or else the best one possible, and set Triton up for it."""
    global _active
    asked = os.environ.get("GPULAB_MODE", "").strip().lower()
    chosen = asked or next(mode for mode in MODES if not obstacle(mode))
    if chosen not in MODES:
        raise LabError(f"GPULAB_MODE is {asked!r}. It must be one of: {', '.join(MODES)}.")
    if reason := obstacle(chosen):
        raise LabError(f"GPULAB_MODE is {chosen}, but {reason}. Unset it to get the best mode.")
    if _active not in (None, chosen) or _triton_loaded_for_other_than(chosen):
        raise LabError(
            f"This process was set up for another mode than {chosen}: restart the kernel."
        )

    os.environ["TRITON_INTERPRET"] = str(int(chosen == "interpreter"))
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # or Triton 3.9 warns in learners' cells
    _active = chosen
    return chosen


def _triton_loaded_for_other_than(mode: str) -> bool:
    triton = sys.modules.get("triton")
    if triton is None or mode == "reference":
        return False
    return isinstance(triton.language.zeros, triton.JITFunction) != (mode == "gpu")


def start() -> None:
    """A notebook's first call: pick the mode and say which."""
    chosen = activate()
    # Printed only where a GPU runs the cell, so it would make the modes' outputs differ.
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    reason = obstacle("gpu")
    print(f"[mode: {chosen}{f', because {reason}' if reason else ''}. {MODES[chosen]}]")


def mode() -> str:
    if _active is None:
        raise LabError("No mode is chosen yet. Run the notebook's first cell, or call lab.start().")
    return _active


def device() -> torch.device:
    """Where this mode keeps the tensors that kernels read."""
    return torch.device("cuda" if mode() == "gpu" else "cpu")


def import_triton() -> tuple[Any, Any]:
    """`triton` and `triton.language`. In reference mode, where no cell calls them, two Nones."""
    if mode() == "reference":
        return None, None
    import triton
    import triton.language as tl

    return triton, tl
