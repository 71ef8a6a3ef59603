"""Moves every control of every view and experiment: live in gpu mode, and recorded otherwise."""

import pytest
import torch

from gpulab import lessons
from gpulab.lab import recording
from gpulab.lab.errors import LabError
from gpulab.lab.experiment import View
from gpulab.lab.widget import Explorer
from gpulab.lessons import radix_select

VIEWS = lessons.declared(View)


def move_every_control(view):
    explorer = Explorer(view)
    for knob in view.knobs:
        control, pictures = explorer.controls[knob.name], set()
        for stop in knob.stops:
            control.value = stop
            assert explorer.status.value == "" or "Showing a recording" in explorer.status.value
            pictures.add(bytes(explorer.image.value))
        assert len(pictures) == len(knob.stops)
        control.value = knob.default
    for _, path in explorer.beside.options[1:]:
        explorer.beside.value = path
        assert bytes(explorer.second_image.value).startswith(b"\x89PNG")


@pytest.mark.parametrize("name", VIEWS)
def test_every_control_moves_the_picture(name):
    assert all(knob.menu or len(knob.stops) >= 5 for knob in VIEWS[name].knobs)
    move_every_control(VIEWS[name])


@pytest.mark.parametrize("name", lessons.experiments())
def test_every_point_is_recorded(name):
    points = recording.default(name).points
    assert [point["settings"] for point in points] == lessons.experiments()[name].grid()
    assert all("results" in point for point in points)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3.0),
        torch.arange(300).view(3, 100).T,
        torch.ones(100, dtype=torch.bfloat16, requires_grad=True),
        torch.tensor([torch.nan, -torch.inf, 1.0]),
    ],
)
def test_a_learners_own_tensor(tensor):
    view = radix_select.passes_of(tensor)
    found = view.compute(n=tensor.numel(), k=2, data="yours")
    kth = tensor.flatten().float().topk(found.k).values[-1]
    assert found.kth_key == radix_select.reference.to_keys(kth.detach())
    assert bytes(Explorer(view).image.value).startswith(b"\x89PNG")


@pytest.mark.parametrize("tensor", [torch.empty(0), torch.zeros(1).expand(10**10)])
def test_an_unusable_tensor_is_refused(tensor):
    with pytest.raises(LabError, match=r"at least one value|up to 100 million"):
        radix_select.passes_of(tensor)
