"""What every chapter's file must be like. `scripts/book.py` runs them whole."""

import ast
import builtins
import re
import shutil
from collections import Counter
from urllib.parse import unquote

import nbformat
import pages
import pytest
from chapters import BOOK, CHAPTERS, cells, exercises, global_names, jupyterlab_anchors, prose, tags

every_chapter = pytest.mark.parametrize("number", CHAPTERS)
TYPES = {"CaptionModel", "Cell", "Example", "Regions"}  # all that plain code takes from capnb
HIDING = {"remove-cell", "remove-input", "hide-cell", "hide-input"}


def code(number):
    return [cell for cell in cells(number) if cell.cell_type == "code"]


@every_chapter
def test_a_chapter_is_saved_small_with_its_quick_outputs(number):
    assert CHAPTERS[number].stat().st_size <= 2**20
    assert all(cell.execution_count for cell in code(number))
    assert code(number)[1].outputs[-1].text.startswith("Profile quick")
    outputs = [output for cell in code(number) for output in cell.outputs]
    assert not [o for o in outputs if o.get("name") == "stderr" or o.output_type == "error"]


@every_chapter
def test_a_chapter_opens_like_the_others(number):
    assert [(c.source, tags(c)) for c in code(number)[:2]] == [
        (c.source, tags(c)) for c in code(1)[:2]
    ]
    assert re.match(r"# \D", cells(number)[0].source), "the table of contents gives the number"
    assert "(reference/glossary.md)" in prose(CHAPTERS[number])


@every_chapter
def test_a_visible_cell_needs_nothing_from_a_hidden_one(number):
    visible, hidden = set(), set()
    for cell in code(number)[1:]:
        bound, read = global_names(cell.source)
        if tags(cell) & HIDING:
            hidden |= bound
        else:
            visible |= bound
            assert not read & hidden - visible, cell.source


@every_chapter
def test_running_an_earlier_cell_again_cannot_change_what_a_later_one_reads(number):
    bound_by, only_read = Counter(), set()
    for cell in code(number)[1:]:
        if "solution" not in tags(cell):
            bound, read = global_names(cell.source)
            nodes = ast.walk(ast.parse(cell.source))
            bound_by.update(bound - {n.asname or n.name for n in nodes if isinstance(n, ast.alias)})
            only_read |= read - bound
    assert not {name for name in only_read if bound_by[name] > 1}


@every_chapter
def test_plain_cells_only_define_and_stand_alone(number):
    defining = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign)
    known, needed = set(vars(builtins)), set()
    for cell in cells(number, "plain"):
        tree, (bound, read) = ast.parse(cell.source), global_names(cell.source)
        assert all(isinstance(node, defining) for node in tree.body), cell.source
        assert not tags(cell) & HIDING
        known, needed = known | bound, needed | read
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                assert not any(name.name.startswith("capnb") for name in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("capnb"):
                assert all(name.name.isupper() or name.name in TYPES for name in node.names)
    assert not needed - known, "these are defined by no plain cell"


@pytest.mark.parametrize("number", list(CHAPTERS)[1:])
def test_a_teaching_chapter_has_exercises_with_folded_solutions(number):
    assert len(exercises(number)) == len(cells(number, "solution")) >= 2
    for exercise in exercises(number):
        assert re.search(r"\*(Easy|Medium|Hard), about \d+ minutes\.\*", exercise.statement.source)
        call = f"book.check_answer(check_{exercise.name.lower()}, {exercise.name})"
        lines = exercise.solution.source.splitlines()
        assert exercise.cell.source.splitlines()[-1] == lines[-1] == call
        assert lines[0] == "# Solution"  # JupyterLab shows a folded cell's first line
        assert exercise.solution.metadata.jupyter.source_hidden
        assert exercise.solution.metadata.mystnb.code_prompt_show == "Show the solution"
        assert tags(exercise.solution) == {"solution", "hide-cell"}


@pytest.mark.parametrize(
    "path", [*CHAPTERS.values(), BOOK / "reference" / "glossary.md"], ids=lambda path: path.stem[:2]
)
def test_links_name_their_headings_as_jupyterlab_does(path):
    for page, anchor in re.findall(r"\]\(([\w./-]*)#([^)]+)\)", prose(path)):
        assert unquote(anchor) in jupyterlab_anchors(path.parent / page if page else path)


def test_the_glossary_links_to_sections_and_not_to_whole_chapters():
    assert not re.findall(r"\]\(([\w./-]*\.ipynb)\)", prose(BOOK / "reference" / "glossary.md"))


@pytest.mark.parametrize("address", ["", "https://example.org/capnb"])
def test_the_front_page_links_the_repository_or_does_not_offer_colab(tmp_path, address):
    shutil.copytree(BOOK / "reference", tmp_path / "reference")
    welcome = nbformat.read(CHAPTERS["00"], 4)
    welcome.cells[1].source = f'REPOSITORY = "{address}"'
    nbformat.write(welcome, path := tmp_path / "welcome.ipynb")
    pages.adapt_to_site(tmp_path)
    text = prose(path)
    assert ("Colab" in text) == (f"repository]({address})" in text) == bool(address)
    assert "## The two captioners" in text


def test_no_command_has_a_comment_which_zsh_would_take_for_arguments():
    texts = [cell.source for number in CHAPTERS for cell in cells(number)]
    texts += [path.read_text("utf-8") for path in [*BOOK.parent.glob("*.md"), *BOOK.glob("*/*.md")]]
    blocks = re.findall(r"(?ms)^ *```(?:sh|bash|shell|console)$(.*?)^ *```", "\n".join(texts))
    commands = "".join(blocks).splitlines()
    for script in BOOK.glob("whole/*.py"):
        commands += re.findall(r"(?m)^ +python .*", script.read_text("utf-8"))
    assert blocks and not [command for command in commands if re.search(r"(^|\s)#", command)]
