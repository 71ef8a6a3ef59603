import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell

from gpulab.lab import course
from gpulab.lab.errors import LabError
from gpulab.workshop import editions, lesson


@pytest.mark.parametrize("path", course.notebooks(), ids=lambda path: path.stem)
def test_the_teaching_notes_add_up_to_the_stated_time(path):
    read = lesson.read(path)
    assert all(bool(part.minutes) != part.title.startswith("Extra: ") for part in read.sections)
    assert read.minutes == lesson.stated_minutes(read)
    assert any(section.mistakes for section in read.sections)
    assert any(section.questions for section in read.sections)


def test_a_lesson_without_notes_takes_its_stated_time(notebook):
    assert lesson.read(notebook("# New\n\n**Time:** 40 minutes.", "## More")).minutes == 40


@pytest.mark.parametrize(
    "notes", [5, {"minutes": "5"}, {"minutes": -1}, {"minuets": 5}, {"questions": "Why?"}]
)
def test_bad_notes_are_named(notebook, notes):
    path = notebook("# New", new_markdown_cell("## Part", metadata={"teaching": notes}))
    with pytest.raises(LabError, match=r'07_new\.ipynb, the teaching notes of "Part"'):
        lesson.read(path)


@pytest.mark.parametrize("cells", [(), ("Hello",), ("## Part",), (new_code_cell("# Code"),)])
def test_a_lesson_needs_a_title(notebook, cells):
    with pytest.raises(LabError, match=r"07_new\.ipynb must start with"):
        lesson.read(notebook(*cells))


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"{}", b"\xff"])
def test_a_damaged_notebook_is_named(notebook, content):
    path = notebook()
    path.write_bytes(content)
    with pytest.raises(LabError, match=r"07_new\.ipynb is not a notebook"):
        lesson.read(path)


def test_an_exercise_that_was_saved_solved_is_refused():
    read = lesson.read(course.notebooks()[0])
    cells = (cell for section in read.sections for cell in section.cells)
    solved = next(cell for cell in cells if "exercise" in cell.metadata.get("tags", []))
    solved.outputs[-1].data["text/plain"] = "Right!"
    with pytest.raises(LabError, match=r"00_start, under .* was saved with an answer"):
        list(editions.parts_of(read, "learner"))
