"""What a notebook calls. Lesson modules import the rest of this package by module."""

from gpulab.lab.cells import print_kernels, run, show_source
from gpulab.lab.modes import device, import_triton, start
from gpulab.lab.widget import explore

__all__ = ["device", "explore", "import_triton", "print_kernels", "run", "show_source", "start"]
