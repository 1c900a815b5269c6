import re
import runpy

import pytest
from helpers import REPOSITORY_ROOT

PAGES = [*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")]


def test_api_reference_matches_the_docstrings():
    page = runpy.run_path(REPOSITORY_ROOT / "tools/api_reference.py")["render_page"]()
    assert (REPOSITORY_ROOT / "docs/api.md").read_text().strip() == page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
