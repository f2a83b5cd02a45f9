"""The code examples and the generated tables of the documentation."""

import re
from pathlib import Path

import pytest

from benchmarks import page

ROOT = Path(__file__).parents[2]
EXAMPLES = [
    pytest.param(code, id=path.name)
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for code in re.findall(r"```python\n(.*?)```", path.read_text(), re.S)
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_example_output_is_finite(code):
    namespace = {}
    exec(code, namespace)
    assert namespace.get("y", namespace.get("out")).isfinite().all()


@pytest.mark.parametrize("path", page.PAGE_PATHS, ids=lambda path: path.name)
def test_tables_match_the_result_files(path):
    text = path.read_text()
    assert "<!-- end -->" in text and page.update_tables(text) == text
