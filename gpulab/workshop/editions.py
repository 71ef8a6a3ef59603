"""What each edition shows of a lesson, as a list of parts for `templates/parts.lua` to lay out."""

import re
from collections.abc import Iterator
from typing import Any

from gpulab.lab.errors import LabError
from gpulab.lab.exercise import UNSOLVED, unfold
from gpulab.workshop import plans
from gpulab.workshop.lesson import Lesson, Section

type Part = dict[str, Any]

EDITIONS = {"learner": "Learner's edition", "key": "Key", "instructor": "Instructor's edition"}
PREDICTION_LINES, ANSWER_LINES = 2, 3
# Lines that say nothing on paper: what they show stands in their place.
PLUMBING = re.compile(r"^(lab\.(explore|show_source)|lesson\.\w+\.check)\(.*\)$\n?", re.MULTILINE)


def prose(markdown: str) -> Part:
    return {"kind": "prose", "text": markdown}


def parts_of(lesson: Lesson, edition: str) -> Iterator[Part]:
    for section in lesson.sections:
        for cell in section.cells:
            if cell.cell_type == "code":
                yield from _code(cell, edition, f'{lesson.name}, under "{section.title}",')
            elif cell.cell_type == "markdown":
                opens = cell is section.cells[0]
                heading, _, body = cell.source.partition("\n") if opens else ("", "", cell.source)
                if opens:
                    yield prose(heading)
                if opens and edition == "instructor":
                    yield from _notes(section, lesson)
                yield prose(_with_attachments(body, cell))
                if edition == "learner" and "**Predict" in cell.source:
                    yield _box("room", "Your prediction") | {"lines": PREDICTION_LINES}


def _box(kind: str, title: str, *parts: Part) -> Part:
    return {"kind": kind, "title": title, "parts": parts}


def _notes(section: Section, lesson: Lesson) -> Iterator[Part]:
    parts = []
    if section is lesson.sections[0] and lesson.minutes:
        slots = [plans.Slot(each.title, each.minutes) for each in lesson.sections if each.minutes]
        parts.append(prose(plans.table(slots, "section")))
    lists = {"Common mistakes": section.mistakes, "Ask the room": section.questions}
    for title, texts in lists.items():
        if texts:
            parts.append(prose("\n".join([f"**{title}**", *(f"- {text}" for text in texts)])))
    minutes = lesson.minutes if section is lesson.sections[0] else section.minutes
    if parts or minutes:
        time = f": {minutes} min" if minutes else ""
        yield _box("notes", f"For the instructor{time}", *parts)


def _with_attachments(markdown: str, cell: Any) -> str:
    for name, bundle in cell.get("attachments", {}).items():
        markdown = markdown.replace(f"(attachment:{name})", f"({_picture_in(bundle)})")
    return markdown


def _picture_in(bundle: dict[str, str]) -> str:
    """As a data URL, or empty if there is none."""
    kind = next((kind for kind in ("image/png", "image/jpeg") if kind in bundle), None)
    return f"data:{kind};base64,{''.join(bundle[kind].split())}" if kind else ""


def _listing(code: str) -> list[Part]:
    code = PLUMBING.sub("", code).strip("\n")
    return [{"kind": "code", "text": code}] if code.strip() else []


def _code(cell: Any, edition: str, where: str) -> list[Part]:
    if "exercise" not in cell.metadata.get("tags", []):
        return [*_listing(cell.source), *map(_output, cell.outputs)]
    verdict = cell.outputs[-1].get("data", {}) if cell.outputs else {}
    if verdict.get("text/plain") != UNSOLVED:  # the cell may hold someone's answer
        raise LabError(
            f"An exercise of {where} was saved with an answer, or without its output. "
            "Put its `...` back, and run `make outputs`."
        )
    *hints, (_, solution) = unfold(verdict["text/html"]).items()
    if edition == "learner":
        lines = ANSWER_LINES + solution.count("\n")
        return [_box("room", "Your answer", *_listing(cell.source)) | {"lines": lines}]
    steps = [{"kind": "hint", "title": number, "text": text} for number, text in hints]
    key = _box("solution", "Hints and solution", *steps, *_listing(solution))
    return [*_listing(cell.source), key]


def _output(output: Any) -> Part:
    """Never an output's HTML, which is where hints and solutions are."""
    bundle = output.get("data", {})
    if picture := _picture_in(bundle):
        caption = output.metadata.get("caption", "").replace("  |  ", "; ")
        text = caption and f"A still of the notebook's widget: {caption}."
        return {"kind": "figure", "picture": picture, "text": text}
    if "text/markdown" in bundle:
        return prose(bundle["text/markdown"])
    text = output.get("text") or bundle.get("text/plain") or "\n".join(output.get("traceback", []))
    return {"kind": "output", "text": re.sub(r"\x1b\[[\d;]*m", "", text).strip("\n")}
