"""The code in the README and the manual runs as it stands, and their links lead somewhere."""

import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from support import run, run_python
from suregrad.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [
    str(path.relative_to(ROOT)) for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
]
ON_SEVERAL_RANKS = "docs/sharding.md", "docs/recipes.md"  # see test_fsdp.py and test_recipes.py


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def commands(program):
    lines = (line for page in PAGES for code in blocks(page, "sh") for line in code.splitlines())
    return [line.partition("#")[0].strip() for line in lines if line.startswith(f"{program} ")]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in ON_SEVERAL_RANKS]
)
def test_the_python_runs_and_trains(page):
    names = {}
    for code in blocks(page, "python"):
        exec(code, names)
    tensors = names["model"].parameters() if "model" in names else [names["hidden"]]
    assert sum(each.grad.abs().sum() for each in tensors if each.requires_grad) > 0


@pytest.mark.parametrize("line", commands("suregrad bench"))
@pytest.mark.sweep
def test_the_benchmarks_run_on_a_small_shape(line, capsys):
    arguments = shlex.split(line.partition("|")[0])[1:]
    small = "--tokens 40 --hidden 16 --vocab 300 --repeats 1 --peers eager"
    assert main([*arguments, *small.split()]) == 0
    assert "eager" in capsys.readouterr().out


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("pkg-config"), reason="there is no pkg-config")
def test_the_commands_that_build_c_programs(tmp_path):
    for name in ("CMakeLists.txt", "cmake", "include", "src", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    shutil.copy(ROOT / "LICENSE", tmp_path / "book.txt")
    script = "".join([*blocks("docs/c-interface.md", "sh"), *blocks("docs/lstm.md", "sh")])
    result = run("sh", "-ec", script, cwd=tmp_path, env={**os.environ, "HOME": str(tmp_path)})
    assert "A sample: MIT" in result.stdout


@pytest.mark.parametrize("page", PAGES)
def test_make_has_the_targets_that_are_named(page):
    targets = re.findall(r"^([\w-]+):", text_of("Makefile"), re.MULTILINE)
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text_of(page), re.MULTILINE)) <= set(targets)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "code", text_of(page), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        path = (ROOT / page).parent / name if name else ROOT / page
        assert path.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, link


def test_the_api_reference_is_that_of_the_docstrings():
    assert run_python(ROOT / "scripts/api_reference.py").stdout == text_of("docs/api.md")
