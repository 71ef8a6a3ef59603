"""Chooses between a Triton kernel and its plain-torch counterpart. Never imports Triton."""

import functools
import importlib.util
import os
from typing import NamedTuple

import torch


class Card(NamedTuple):
    """What a launch plan needs to know about a GPU."""

    multiprocessors: int
    capability: tuple[int, int]


H100 = Card(multiprocessors=132, capability=(9, 0))


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def uses_triton(tensor: torch.Tensor) -> bool:
    return (tensor.is_cuda or (tensor.is_cpu and interpreting())) and has_triton()


@functools.cache
def card(device: torch.device) -> Card:
    """The GPU behind `device`. Off the GPU, plans are an H100's, so that tests follow its paths."""
    if device.type != "cuda":
        return H100
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, (properties.major, properties.minor))
