"""The manual's examples run, and its links lead somewhere.

The `python` and `sh` blocks of a page run in order, in a folder that holds a copy of examples/. Its Python
blocks share their names. A block that needs a GPU, the network or other people's files is marked `notest`.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support.examples import EXAMPLES

ROOT = EXAMPLES.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^ *```(.*)\n((?s:.*?))^ *```$", re.MULTILINE)
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_the_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    python = shlex.quote(sys.executable)
    prelude = f'python() {{ {python} "$@"; }}\ncellfuse() {{ python -m cellfuse "$@"; }}\n'
    text, names = page.read_text(encoding="utf-8"), {"__name__": "example"}
    for block in BLOCK.finditer(text):
        language, code, line = block[1], textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
        assert language not in ("py", "python3", "bash", "shell", "console"), "only python and sh are run"
        if language == "python":
            if "import torch" in code:
                pytest.importorskip("torch")
            exec(compile("\n" * line + code, str(page), "exec"), names)
        elif language == "sh":
            done = subprocess.run(
                ["bash", "-eo", "pipefail", "-c", prelude + code], capture_output=True, text=True
            )
            assert not done.returncode, f"{page.name}, line {line}:\n{done.stdout}{done.stderr}"


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


@every_page
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], (
                path,
                anchor,
            )


def test_the_files_that_the_architecture_names_exist():
    root = Path(__file__).parents[2]
    files = [
        str(path)
        for folder in ("cellfuse", "cases", "docs", "tests")
        for path in (root / folder).rglob("*.py")
    ]
    named = set(
        re.findall(r"`([\w/]+\.py)`", (root / "docs" / "architecture.md").read_text(encoding="utf-8"))
    )
    assert len(named) > 50 and not [name for name in named if not any(x.endswith(f"/{name}") for x in files)]
