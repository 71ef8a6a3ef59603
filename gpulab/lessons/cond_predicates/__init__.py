"""03_cond_predicates: where a flag lives, and one CUDA graph for each path."""

from gpulab.lessons.cond_predicates.drawing import placement
from gpulab.lessons.cond_predicates.exercises import (
    break_it,
    find_predicates,
    graph_key,
    mend_it,
    mixed_devices,
    simple_pass,
    write_the_pass,
)
from gpulab.lessons.cond_predicates.models import Flagged, decoder, export_as_if_on_gpu
from gpulab.lessons.cond_predicates.speed import branches, print_speed_table, stepping, timeline

__all__ = [
    "Flagged", "branches", "break_it", "decoder", "export_as_if_on_gpu", "find_predicates",
    "graph_key", "mend_it", "mixed_devices", "placement", "print_speed_table", "simple_pass",
    "stepping", "timeline", "write_the_pass",
]  # fmt: skip
