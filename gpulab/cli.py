"""The `gpulab` command."""

import argparse
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path


def open_lab(folder: Path, jupyter_options: list[str]) -> None:
    from gpulab.lab import course

    for kept in course.copy_to(folder):
        print(f"Kept your {kept}. For a fresh copy, rename it and run this again.")
    from jupyterlab.labapp import main as serve

    os.chdir(folder)
    # Rented GPU machines often log in as root. The token and localhost still guard the server.
    serve([course.notebooks()[0].name, "--allow-root", *jupyter_options])


def record(name: str | None, folder: Path) -> None:
    from gpulab import lessons
    from gpulab.lab import bench, cells, course, modes, recording
    from gpulab.lab.errors import LabError

    notebooks = {path.stem: path for path in course.notebooks()}
    experiments = lessons.experiments()
    names = _chosen(name, [*experiments, *notebooks])
    if modes.activate() != "gpu":
        reason = modes.obstacle("gpu") or f"GPULAB_MODE is {modes.mode()}"
        raise LabError(f"Recording needs gpu mode, but {reason}.")
    folder.mkdir(parents=True, exist_ok=True)  # fail before the measuring, not after
    for chosen in names:
        if chosen in experiments:
            print("Wrote", recording.save(folder, chosen, bench.measure_grid(experiments[chosen])))
        else:
            print(f"Running {chosen} to record its GPU cells", flush=True)
            course.execute(notebooks[chosen], **{cells.RECORD_TO: str(folder.resolve())})


def print_speed(name: str | None) -> None:
    from gpulab import lessons
    from gpulab.lab import bench, modes, recording

    experiments = {key: value for key, value in lessons.experiments().items() if value.subject}
    for chosen in _chosen(name, list(experiments)):
        experiment = experiments[chosen]
        if modes.activate() == "gpu":
            points, source = bench.measure_grid(experiment), recording.live_source()
        else:
            recorded = recording.default(chosen)
            points, source = recorded.points, recorded.source
        print(f"{chosen}: milliseconds, {source}. Ratios are for {experiment.subject}.\n")
        print(bench.speed_table(experiment, points), end="\n\n", flush=True)


def _chosen(name: str | None, known: list[str]) -> list[str]:
    if name is not None and name not in known:
        sys.exit(f"gpulab: there is no experiment {name!r}. Choose from: {', '.join(known)}.")
    return known if name is None else [name]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gpulab", description="How PyTorch really runs on a GPU.")
    commands = parser.add_subparsers(dest="command", required=True)
    lab = commands.add_parser(
        "lab",
        help="copy the course to DIR, keeping your edits there, and open JupyterLab",
        epilog="Other options go to JupyterLab, written as --port=8890 or --no-browser.",
    )
    lab.add_argument("folder", nargs="?", type=Path, default="gpulab-course", metavar="DIR")
    recorder = commands.add_parser("record", help="measure on this GPU and keep the results")
    recorder.add_argument("--out", type=Path, default="recordings", metavar="DIR")
    for command in (recorder, commands.add_parser("bench", help="print the speed tables")):
        command.add_argument("name", nargs="?", metavar="EXPERIMENT", help="all, if left out")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    options, rest = parser.parse_known_args(argv)
    if rest and options.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if importlib.util.find_spec("ipywidgets") is None:
        sys.exit('gpulab: the course is not installed. In a checkout: pip install ".[course]"')
    from gpulab.lab.errors import LabError

    try:
        if options.command == "lab":
            open_lab(options.folder.expanduser(), rest)
        elif options.command == "record":
            record(options.name, options.out.expanduser())
        else:
            print_speed(options.name)
    except (LabError, OSError) as error:
        sys.exit(f"gpulab: {error}")
    except KeyboardInterrupt:
        print("gpulab: interrupted. Whatever was finished is kept.", file=sys.stderr)
        sys.exit(130)
