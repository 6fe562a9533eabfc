"""The documentation's code runs, page by page, and its links lead somewhere."""

import re

import pytest

from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SAMPLES = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if SAMPLES[page]], ids=lambda page: page.name
)
def test_samples_run(page):
    namespace = {"__name__": __name__}
    for sample in SAMPLES[page]:
        exec(compile(sample, str(page), "exec"), namespace)
    assert len(namespace) > 2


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
