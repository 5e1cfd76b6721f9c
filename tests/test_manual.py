"""The manual's examples run, and its links lead somewhere."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxreg

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: "".join(blocks)
    for name, page in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_give_estimates(name):
    names = {}
    exec(EXAMPLES[name], names)
    results = [value.rss if isinstance(value, jaxreg.Fit) else value for value in names.values()]
    numbers = [value for value in results if isinstance(value, float | np.ndarray | jax.Array)]
    assert numbers
    assert all(np.isfinite(np.asarray(value)).all() for value in numbers)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_pages_and_headings(name):
    page = PAGES[name]
    for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [heading.lower().replace(" ", "-") for heading in headings]
