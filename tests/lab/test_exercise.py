from dataclasses import replace

import pytest
import torch

from gpulab.lab import exercise, sandbox
from gpulab.lab.exercise import Exercise, equals

DOUBLE = Exercise(
    cases=lambda: ({"x": torch.ones(n)} for n in (1, 2, 3)),
    judge=equals(lambda x: 2 * x),
    hints=("x < 2x", "the second hint"),
    solution="def double(x): return 2 * x",
)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("...", "unsolved"),
        ("return ...", "unsolved"),
        ("return 2 * x[...]", "right"),
        ("return x.mul_(2).tolist()", "right"),
        ("pass", "wrong"),
        ("return 'two'", "wrong"),
        ("return x * torch.nan", "wrong"),
    ],
)
def test_verdicts(cell, body, status):
    assert DOUBLE.grade(cell(f"def double(x):\n    {body}\n")).status == status


def test_hints_are_folded_and_text_stays_text(cell, monkeypatch):
    shown = []
    monkeypatch.setattr(exercise, "display", lambda bundle, raw: shown.append(bundle["text/html"]))
    DOUBLE.check(cell("def double(x): raise ValueError('<img>')"))
    (page,) = shown
    assert "&lt;img&gt;" in page
    assert "x &lt; 2x" in page
    assert "<details open" not in page
    assert page.index("Hint 2") < page.index("Solution") < page.index("</details>")


@pytest.mark.triton
def test_a_crash_names_its_input(cell):
    answer = cell("import os\ndef double(x): return os.abort() if len(x) > 1 else 2 * x.cpu()\n")
    message = replace(DOUBLE, triton=True).grade(answer).message
    assert "crashed" in message
    assert message.endswith("x = [1.0, 1.0]")


@pytest.mark.triton
def test_a_hang_is_stopped(cell, monkeypatch):
    monkeypatch.setattr(sandbox, "TIMEOUT_SECONDS", 1)
    answer = cell("def double(x):\n    while True: pass\n")
    assert "still running" in replace(DOUBLE, triton=True).grade(answer).message
