"""The documentation's code runs, page by page, and its links lead somewhere."""

import re
import runpy

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLES[page]], ids=lambda page: page.name
)
def test_samples_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_samples.py"  # A real file, since Triton reads its source.
    script.write_text("\n".join(SAMPLES[page]))
    assert any(not name.startswith("__") for name in runpy.run_path(str(script)))


def test_links():
    links = [
        (page, target)
        for page in PAGES
        for target in re.findall(r"\]\(([^)#:]+)[#)]", page.read_text())
    ]
    assert links
    assert not [
        (page.name, target) for page, target in links if not (page.parent / target).exists()
    ]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda e: e.name)
def test_examples_run(example, capsys):
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out
