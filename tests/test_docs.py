"""The examples in the manual run as written."""

import re
import shlex
from pathlib import Path

import pytest

import remat_opt as ro
from tests.support.checks import need_module

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXTRAS = {
    "ro.plot": "matplotlib",
    "remat-opt plot": "matplotlib",
    "remat_opt.torch": "torch",
    "remat_opt.tensorflow": "tensorflow",
    "import onnx": "onnx",
}


def examples(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_examples(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for language, code in examples(page):
        for marker in filter(code.__contains__, EXTRAS):
            need_module(EXTRAS[marker])
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in code.splitlines() if language == "sh" else ():
            if line.startswith("remat-opt "):
                status, _, error = cli(*shlex.split(line)[1:])
                assert status == 0, f"{line}: {error}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for target in re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_lists_every_public_name():
    listed = re.findall(r"^::: remat_opt\.(\w+)", (ROOT / "docs" / "reference.md").read_text(), re.MULTILINE)
    assert set(listed) == {*ro.__all__, "torch", "tensorflow"}
