import pytest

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
