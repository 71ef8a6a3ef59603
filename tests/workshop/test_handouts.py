import base64
import html
import io
import re
import shutil
import sys

import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_output
from PIL import Image

from gpulab import cli, lessons
from gpulab.lab import course
from gpulab.lab.exercise import Exercise
from gpulab.workshop import convert, editions, handouts, lesson

MARGIN = 50  # points: a little under the template's
AWKWARD = r"<script>alert(1)</script> $a$ costs $5 #let x @ref C:\new\table // <b> & ~ ] -8 a--b"


def squeezed(text):
    return re.sub(r"[\s\u200b]", "", text)


def pages_of(path):
    import pypdfium2

    return list(pypdfium2.PdfDocument(path))


def text_of(path):
    """Without white space, which line breaks and page breaks change."""
    if path.suffix == ".pdf":
        return squeezed("".join(page.get_textpage().get_text_range() for page in pages_of(path)))
    return squeezed(html.unescape(re.sub("<[^>]*>", "", path.read_text(encoding="utf-8"))))


def assert_nothing_is_clipped(path):
    for number, page in enumerate(pages_of(path), start=1):
        width, height = page.get_size()
        for thing in page.get_objects(max_depth=1):
            left, bottom, right, top = thing.get_bounds()
            assert left > MARGIN and right < width - MARGIN, f"page {number} of {path}"
            assert bottom > MARGIN / 2 and top < height - MARGIN, f"page {number} of {path}"


def assert_loads_nothing(path):
    tags = re.findall(r"<(\w+)([^>]*)>", path.read_text(encoding="utf-8"))
    assert not {"script", "link", "iframe", "object", "embed"} & {name for name, _ in tags}
    assert all('src="data:' in rest for _, rest in tags if "src=" in rest)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("handouts") / "l'été $ #1"
    (folder / "key").mkdir(parents=True)
    (folder / "key" / "mine.pdf").write_text("mine")
    cli.main(["handouts", "--out", str(folder)])
    return folder


@pytest.mark.slow
def test_each_edition_has_each_lesson_and_a_booklet_and_other_files_stay(built):
    names = [*(path.stem for path in course.notebooks()), "course", "checklist"]
    files = {f"{name}.{suffix}" for name in names for suffix in ("html", "pdf")}
    extra = {"learner": set(), "key": {"mine.pdf"}, "instructor": {"plans.html", "plans.pdf"}}
    for edition in built.iterdir():
        assert {path.name for path in edition.iterdir()} == files | extra.pop(edition.name)
    assert not extra
    assert (built / "key" / "mine.pdf").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["html", "pdf"])
def test_hints_solutions_and_notes_reach_only_their_editions(built, suffix):
    learner, key, instructor = (text_of(built / e / f"course.{suffix}") for e in editions.EDITIONS)
    sources = "".join(path.read_text("utf-8") for path in built.glob("learner/*.html"))
    learner += squeezed(html.unescape(sources))
    exercises = lessons.declared(Exercise).values()
    for secret in (squeezed(text) for each in exercises for text in (*each.hints, each.solution)):
        assert secret in key and secret in instructor and secret not in learner
    assert "Yourprediction" in learner and "Youranswer" in learner
    for words in ("Commonmistakes", "Asktheroom", "Afullday", "wrap-up", "Fortheinstructor"):
        assert words in instructor and words not in key + learner


@pytest.mark.slow
@pytest.mark.parametrize("edition", editions.EDITIONS)
def test_a_booklet_has_contents_page_numbers_and_every_figure(built, edition):
    pdf, page = built / edition / "course.pdf", built / edition / "course.html"
    assert_nothing_is_clipped(pdf)
    assert_loads_nothing(page)
    texts = [each.get_textpage().get_text_range() for each in pages_of(pdf)]
    assert all(f"{n} / {len(texts)}" in text for n, text in enumerate(texts, start=1))
    title = lesson.read(course.notebooks()[0]).title
    starts = int(re.search(rf"{title}[ .]*(\d+)", texts[0])[1])
    assert texts[starts - 1].startswith(title)

    widgets = sum(path.read_text("utf-8").count("lab.explore(") for path in course.notebooks())
    assert page.read_text("utf-8").count("<img ") >= widgets
    for path in (pdf, page):
        assert text_of(path).count("Astillofthenotebook'swidget") == widgets
        assert "n=100million;recordedonNVIDIA" in text_of(path)


@pytest.mark.slow
def test_a_new_notebooks_text_stays_text_and_fits_the_page(notebook, tmp_path):
    Image.new("L", (300, 4000)).save(png := io.BytesIO(), "png")
    tall = {"image/png": base64.b64encode(png.getvalue()).decode()}
    outputs = [
        new_output("stream", name="stdout", text=f"\x1b[31m4{AWKWARD}\x1b[0m\n{'w' * 300}"),
        new_output("display_data", {"text/html": "<i>hidden</i>", "text/plain": f"5{AWKWARD}"}),
        new_output("display_data", tall),
    ]
    notes = {"teaching": {"minutes": 5, "questions": [f"6{AWKWARD}"]}}
    path = notebook(
        f"# 1{AWKWARD}",
        new_markdown_cell(
            f"## Part\n2{AWKWARD}\n\n<div>\nraw\n</div>\n\n---\n> quote", metadata=notes
        ),
        "![far](https://example.org/a.png) [gone](#nowhere)\n\n| a |\n| - |\n| last row |",
        new_markdown_cell(
            "![near](attachment:a.png)\n\n```\nunclosed", attachments={"a.png": tall}
        ),
        new_code_cell(
            f'3{AWKWARD} "```"\n' + "long = " * 40 + "\n" + "line\n" * 150, outputs=outputs
        ),
    )
    handouts.build([path], tmp_path)
    pdf, page = (tmp_path / "instructor" / f"07_new.{suffix}" for suffix in ("pdf", "html"))
    for text in (text_of(pdf), text_of(page)):
        for number in range(1, 7):
            assert squeezed(f"{number}{AWKWARD}") in text
        assert "<div>raw</div>" in text and "w" * 300 in text and text.count("line") >= 150
        assert "hidden" not in text and "|lastrow" not in text
    assert page.read_text("utf-8").count("<img ") == 2
    assert_nothing_is_clipped(pdf)
    assert_loads_nothing(page)


@pytest.mark.slow
def test_the_capstones_checklist_is_a_handout_of_one_page(notebook, tmp_path):
    capstone = course.shipped("notebooks") / "11_capstone.ipynb"
    handouts.build([notebook("# New", lesson.read(capstone).sections[-1].cells[0])], tmp_path)
    for edition in editions.EDITIONS:
        assert len(pages_of(pdf := tmp_path / edition / "checklist.pdf")) == 1
        assert text_of(pdf).startswith("Checklist:") and "Asktheroom" not in text_of(pdf)


@pytest.mark.parametrize(
    ("version", "words"),
    [
        (None, "none is installed. Get it with `conda install"),
        ("2.17.1", "pandoc is older. Get it with `conda install"),
        ("3.10", "pip install typst"),
    ],
)
def test_a_missing_converter_says_how_to_get_it(version, words, tmp_path, monkeypatch):
    if version:
        (tmp_path / "pandoc").write_text(f"#!{shutil.which('sh')}\necho pandoc {version}\n")
        (tmp_path / "pandoc").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(convert.sysconfig, "get_path", lambda name: str(tmp_path))
    monkeypatch.setitem(sys.modules, "typst", None)
    with pytest.raises(SystemExit, match=words):
        cli.main(["handouts", "--out", str(tmp_path / "out")])
    assert not (tmp_path / "out").exists()
