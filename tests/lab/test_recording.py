import json
from pathlib import Path

import pytest

from gpulab.lab import recording
from gpulab.lab.errors import LabError, Refused

pytestmark = pytest.mark.usefixtures("toy_machine")
POINTS = [
    {"settings": {"n": 1}, "results": {2: 0.25, 10: "µ"}},
    {"settings": {"n": 2}, "refused": "Too large."},
]


def save(points=POINTS):
    return recording.save(recording.OWN_FOLDER, "toy", points)


def test_a_learners_recording_is_found_and_read():
    assert recording.find("toy") == {}
    path = save()
    assert recording.find("toy") == {"toy-gpu (yours)": path}
    recorded = recording.default("toy")
    assert recorded.source == "recorded on Toy GPU, torch 2.11, Triton 3.6"
    assert recorded.results({"n": 1}) == {"2": 0.25, "10": "µ"}
    with pytest.raises(Refused, match="Too large"):
        recorded.results({"n": 2})
    with pytest.raises(LabError, match="no point"):
        recorded.results({"n": 3})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_editors_formatting_does_no_damage(encoding):
    path = save()
    before = recording.load(path)
    text = json.dumps(json.loads(path.read_text()), indent=4, ensure_ascii=False)
    path.write_text(text, encoding, newline="\r\n")
    assert recording.load(path) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: b"\xff\x00\xfe",
        lambda data: b"[]",
        lambda data: data.replace(b"0.25", b"0.26"),
        lambda data: data.replace(b'"machine"', b'"engine"'),
        lambda data: data.replace(b'"format": 1', b'"format": 2'),
    ],
)
def test_damage_names_the_file(damage):
    path = save()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LabError, match=r"toy\.json (is damaged|was recorded by a newer)"):
        recording.load(path)


def test_an_interrupted_write_keeps_the_earlier_recording(monkeypatch):
    path = save()
    before = recording.load(path)

    def write_half(self, text):
        self.write_bytes(text[:20].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", write_half)
    with pytest.raises(KeyboardInterrupt):
        save([])
    assert recording.default("toy") == before
