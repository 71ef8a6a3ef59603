"""Measures an experiment's whole grid, for a recording or a speed table."""

from typing import Any

from tqdm import tqdm

from gpulab.lab.errors import Refused
from gpulab.lab.experiment import Experiment, Knob

PEER = "peer: "  # starts the label of another library's kernel


def measure_grid(experiment: Experiment) -> list[dict[str, Any]]:
    points = []
    for settings in tqdm(experiment.grid(), desc=experiment.name, unit="point"):
        try:
            points.append({"settings": settings, "results": experiment.measure(settings)})
        except Refused as refusal:
            points.append({"settings": settings, "refused": str(refusal)})
    return points


def speed_table(experiment: Experiment, points: list[dict[str, Any]]) -> str:
    """Markdown: each contender's milliseconds, then how the experiment's subject compares."""
    rows = []
    for point in points:
        row = {name: Knob.label(stop) for name, stop in point["settings"].items()}
        if "refused" in point:
            rows.append(row | {"refused": point["refused"]})
            continue
        times = {label: timing["ms"] for label, timing in point["results"].items()}
        peers = {label: times.pop(label) for label in list(times) if label.startswith(PEER)}
        ours = times[experiment.subject]
        row |= {label: f"{ms:g}" for label, ms in times.items()}
        ratios = {"× floor": ours / times["floor"], "speed-up on torch": times["torch"] / ours}
        if peers:
            best = min(peers, key=peers.__getitem__)
            row["fastest peer"] = f"{peers[best]:g} ({best.removeprefix(PEER)})"
            ratios["speed-up on peer"] = peers[best] / ours
        rows.append(row | {label: f"{ratio:.2f}" for label, ratio in ratios.items()})
    return markdown_table(rows)


def markdown_table(rows: list[dict[str, str]]) -> str:
    """Padded, so that it reads as well in a terminal."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    widths = [max(len(column), *(len(row.get(column, "")) for row in rows)) for column in columns]
    lines = [columns, ["-" * (width - 1) + ":" for width in widths]]
    lines += [[row.get(column, "") for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(map(str.rjust, line, widths))} |" for line in lines)
