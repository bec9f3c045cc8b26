"""The copies that students and instructors get. None ever overwrites work."""

import pytest

from mlsys_kit.hardware.files import shipped
from mlsys_kit.lab import launch
from mlsys_kit.lab.sources import sources, tasks


@pytest.fixture
def build():
    pytest.importorskip("jupytext")
    return pytest.importorskip("mlsys_kit.lab.build")


def test_opening_the_labs_again_keeps_edits_and_restores_what_is_missing(tmp_path):
    edited, deleted, *_ = copies = launch.copy_labs(tmp_path / "my labs" / "é")
    assert [copy.stem for copy in copies] == [source.stem for source in sources()]
    edited.write_text("my work")
    deleted.unlink()
    assert launch.copy_labs(edited.parent) == copies == sorted(edited.parent.iterdir())
    assert edited.read_text() == "my work"
    assert deleted.read_bytes() == (shipped("notebooks") / deleted.name).read_bytes()


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    pytest.importorskip("jupyterlab")
    (tmp_path / "file").write_text("my work")
    with pytest.raises(SystemExit, match=r"Cannot put the labs in .*file"):
        launch.open_labs(tmp_path / "file")


@pytest.mark.parametrize("source", [source for source in sources() if tasks(source)], ids=lambda s: s.stem)
def test_answers_can_be_left_out_and_the_checks_seeded(build, source):
    def text(**options):
        return [cell.source for cell in build.notebook(source, **options).cells]

    folded, bare, solved = text(), text(answers=False), text(solved=True)
    assert [cell for cell in folded if "Show the answer" not in cell] == bare
    assert len(folded) - len(bare) == len(tasks(source))
    stubs = [stub for stub, answer in zip(bare, solved, strict=True) if stub != answer]
    assert len(stubs) == len(tasks(source)) and all("raise NotImplementedError" in stub for stub in stubs)
    assert "SOLUTION" not in "".join(folded + solved)
    assert "".join(text(answers=False, seed=-7)).count(", seed=-7)") == len(stubs)


def test_a_course_is_written_whole_or_not_at_all(build, tmp_path):
    student, solution = build.write_course(tmp_path, ["04"], answers=False)
    assert (student.parent.name, solution.parent.name) == ("student", "solutions")
    assert "Show the answer" not in student.read_text(encoding="utf-8")
    assert build.write_course(tmp_path, ["04"], answers=False) == [student, solution]
    solution.write_text("my notes")
    with pytest.raises(ValueError, match="exists and differs"):
        build.write_course(tmp_path, ["03", "04"], answers=False)
    assert solution.read_text() == "my notes" and len(list(tmp_path.glob("*/*"))) == 2
    with pytest.raises(ValueError, match="No lab starts with 99"):
        build.write_course(tmp_path, ["03", "99"])
