import os

import pytest

from gpulab.kernels.backend import Card
from gpulab.lab import cells
from gpulab.lab.errors import LabError


def test_a_cell_is_recorded_then_replayed_and_an_edit_is_noticed(
    cell, toy_machine, monkeypatch, capsys
):
    code = "def probe():\n    print('hello')\n    return {'n': 7}\n"
    monkeypatch.setenv(cells.RECORD_TO, "recordings")
    monkeypatch.setattr(cells, "mode", lambda: "gpu")
    assert cells.run(cell(code)) == {"n": 7}
    assert capsys.readouterr().out.startswith("hello\n[source: measured now on Toy GPU")

    monkeypatch.setattr(cells, "mode", lambda: "reference")
    assert cells.run(cell(code + "    # only a comment\n")) == {"n": 7}
    assert capsys.readouterr().out.startswith("hello\n[source: recorded on Toy GPU")
    assert cells.run(cell(code.replace("7", "8"))) == {"n": 7}
    assert "You changed this function" in capsys.readouterr().out
    with pytest.raises(LabError, match="other needs a GPU"):
        cells.run(cell("def other(): pass\n"))


def test_a_card_or_a_system_that_lacks_the_need_gets_the_recording(
    cell, toy_machine, monkeypatch, capsys
):
    monkeypatch.setattr(cells, "mode", lambda: "gpu")
    monkeypatch.setenv(cells.RECORD_TO, "recordings")
    cells.run(cell("def probe(): return 'recorded'\n"))
    monkeypatch.delenv(cells.RECORD_TO)
    edited = cell("def probe(): return 'live'\n")

    for capability, expected in (((9, 0), "live"), ((7, 5), "recorded")):
        monkeypatch.setattr(cells, "card", lambda _, its=capability: Card(40, its))
        assert cells.run(edited, needs="hopper") == expected
    assert "as this needs a Hopper GPU" in capsys.readouterr().out
    monkeypatch.setattr(os, "posix_fallocate", print, raising=False)
    assert cells.run(edited, needs="posix_fallocate") == "live"
    monkeypatch.delattr(os, "posix_fallocate")
    assert cells.run(edited, needs="posix_fallocate") == "recorded"


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("void at::native::(anonymous namespace)::gather<float, 2>(float*)", "gather"),
        ("std::enable_if<!(false), void>::type internal::gemvx::kernel<int>(int)", "gemvx::kernel"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD"),
    ],
)
def test_a_profile_names_each_kernel_briefly(signature, name):
    assert cells._short_name(signature) == name
