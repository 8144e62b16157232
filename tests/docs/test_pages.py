"""The manual's snippets run as they are written, and its links lead somewhere."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import has_gpu
from tests.docs.snippets import FENCED, snippets
from tests.docs.stock import stock_folder

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
RUNS = [
    pytest.param(page, backend, id=f"{page.name}-{backend}")
    for page in PAGES
    for backend in sorted({snippet.backend for snippet in snippets(page)})
]


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    return stock_folder(tmp_path_factory.mktemp("stock"))


def follow(page, backend, folder):
    """In a process of its own, since pages register operators."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    line = [sys.executable, "-m", "tests.docs.snippets", page, backend]
    return subprocess.run(
        line, cwd=folder, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )


@pytest.mark.parametrize(("page", "backend"), RUNS)
def test_the_snippets_of_a_page_run_in_order(page, backend, stocked, tmp_path):
    if backend == "cuda" and not has_gpu():
        pytest.skip(f"the GPU snippets of {page.name} need CuPy and an NVIDIA GPU")
    finished = follow(page, backend, shutil.copytree(stocked, tmp_path / "folder"))
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    "block", ["```python\nmisspelt\n```", "```sh\ndataflow-rt run absent.onnx \\\n  a.npz -o b.npz\n```"]
)
def test_a_broken_snippet_is_named_by_its_line(block, tmp_path):
    (tmp_path / "page.md").write_text(f"# Title\n\n{block}\n")
    finished = follow("page.md", "cpu", tmp_path)
    assert finished.returncode and 'page.md", line 4' in finished.stderr


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
