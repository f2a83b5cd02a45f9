"""Regenerates the tables of docs/performance*.md from the result files.

A table is between `<!-- RECORD PART -->` and `<!-- end -->`. RECORD is the stem of a result file,
and PART is "layers", "overhead", "inference", "untuned", "models", "fuse" or "modules".
"""

import json
import re
from pathlib import Path

from . import inference, overhead, untuned
from .layers import report as layer_report
from .models import report as model_report
from .result_files import RESULTS_DIRECTORY

PAGE_PATHS = sorted(Path(__file__).parents[1].glob("docs/performance*.md"))


def _format_part(stem: str, part: str) -> str:
    results = json.loads((RESULTS_DIRECTORY / f"{stem}.json").read_text())
    match part:
        case "layers":
            return layer_report.format_tables(results)
        case "overhead":
            return overhead.format_table(results["rows"])
        case "inference":
            return inference.format_table(results["rows"])
        case "untuned":
            return untuned.format_table(results["rows"], max_row_count=8)
        case _:
            return model_report.format_tables(results)[part]


def update_tables(page: str) -> str:
    """Returns the text of `page` with all of its tables regenerated."""

    def format_section(match: re.Match[str]) -> str:
        stem, part = match.groups()
        table = re.sub(r"-{4,}", "---", re.sub(r" {2,}", " ", _format_part(stem, part)))
        return f"<!-- {stem} {part} -->\n{table}\n<!-- end -->"

    return re.sub(r"<!-- (\S+) (\w+) -->.*?<!-- end -->", format_section, page, flags=re.S)


if __name__ == "__main__":
    for path in PAGE_PATHS:
        path.write_text(update_tables(path.read_text()))
