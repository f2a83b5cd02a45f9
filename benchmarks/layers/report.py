"""Formats the results of the layer benchmark as Markdown tables and as a plot."""

import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure
from tabulate import tabulate

from ..result_files import AXATTN_LABEL, CUDA_GRAPH_SUFFIX, MIB, Results, Row, format_row_name

MODES = "forward", "forward_backward"
TIME_HEADER = "Forward, ms", "Speedup", "Forward + backward, ms", "Speedup"
_GROUP_TITLES = {
    "relative": "Relative position embeddings",
    "plain": "Plain",
    "bias": "Pair bias",
    "position": "Position bias",
    "reduced": "Spatial reduction",
}


def get_fastest_baseline(row: Row, mode: str) -> str:
    times = row[mode]["ms"]
    baselines = (name for name in times if not name.startswith(AXATTN_LABEL))
    return min(baselines, key=lambda name: times[name]["median"])


def get_speedup(row: Row, mode: str) -> float:
    """Returns the median time of the fastest baseline divided by axattn's."""
    times = row[mode]["ms"]
    return times[get_fastest_baseline(row, mode)]["median"] / times[AXATTN_LABEL]["median"]


def format_time_cells(row: Row, mode_suffix: str = "", decimal_count: int = 1) -> list[str]:
    """Returns the cells under `TIME_HEADER`."""
    cells = []
    for mode in (mode + mode_suffix for mode in MODES):
        cells.append(f"{row[mode]['ms'][AXATTN_LABEL]['median']:.3g}")
        cells.append(
            f"{get_speedup(row, mode):.{decimal_count}f}x {get_fastest_baseline(row, mode)}"
        )
    return cells


def format_tables(results: Results) -> str:
    header = "Layer", "Size", *TIME_HEADER, "Roofline, ms", "Peak MiB, axattn / baseline"
    sections = []
    for title, rows, mode_suffix in _iterate_sections(results):
        table = [_format_row(row, mode_suffix) for row in rows]
        text = tabulate(table, header, "github", disable_numparse=True)
        sections.append(f"### {title}{_format_mean_speedups(rows, mode_suffix)}\n\n{text}")
    if saved_rows := results["saved_bytes"]:
        table = [[row["size"], row[AXATTN_LABEL] / MIB, row["eager"] / MIB] for row in saved_rows]
        text = tabulate(table, ["Size", "axattn, MiB", "Eager, MiB"], "github", floatfmt=".1f")
        sections.append(f"### Memory that AxialAttention2d saves for the backward pass\n\n{text}")
    return "\n\n".join(sections)


def list_failures(results: Results) -> list[str]:
    failures = [
        f"{name} is incorrect on {row['group']} {row['name']}: {reason}"
        for row in results["rows"]
        for name, reason in row["incorrect"].items()
    ]
    return failures + [f"{name}: {reason}" for name, reason in results["failures"].items()]


def format_summary(results: Results) -> str:
    """Returns the mean speedups, the times of the CUDA and Triton backends, and the failures."""
    lines = [f"{results['hardware']}, {results['dtype']}: {len(results['rows'])} layers"]
    for title, rows, mode_suffix in _iterate_sections(results):
        if mean_speedups := _format_mean_speedups(rows, mode_suffix):
            lines.append(f"- {title}{mean_speedups}")
    for row in _get_timed_rows(results, "relative", CUDA_GRAPH_SUFFIX):
        medians = ", ".join(
            f"{name} {quantiles['median']:.3g}"
            for name, quantiles in row["forward_backward" + CUDA_GRAPH_SUFFIX]["ms"].items()
            if name != AXATTN_LABEL
        )
        lines.append(f"- {row['name']}, ms in a CUDA graph: {medians}")
    lines += [
        f"- {row['group']} {format_row_name(row['name'], row['contention'])}"
        for row in results["rows"]
        if "contention" in row
    ]
    lines += [f"- FAILED: {failure[:200]}" for failure in list_failures(results)[:10]]
    return "\n".join(lines)


def plot_speedups(results: Results, path: Path) -> None:
    figure = Figure((8, 1.4 + 0.28 * len(results["rows"])), layout="constrained")
    axes, labels = figure.subplots(), list[str]()
    for group, title in _GROUP_TITLES.items():
        if rows := [row for row in _get_timed_rows(results, group) if "contention" not in row]:
            bar_indices = range(len(labels), len(labels) + len(rows))
            speedups = [get_speedup(row, "forward_backward") for row in rows]
            axes.bar_label(axes.barh(bar_indices, speedups, label=title), fmt="%.1fx", padding=3)
            labels += [row["name"] for row in rows]
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speedup over the fastest baseline, forward + backward")
    axes.set_title(f"{results['hardware']}, {results['dtype']}")
    if labels:
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def _get_timed_rows(results: Results, group: str, mode_suffix: str = "") -> list[Row]:
    """Returns the rows of `group` in which axattn and a baseline have times in both modes."""

    def is_comparable(names: Collection[str]) -> bool:
        return AXATTN_LABEL in names and not all(name.startswith(AXATTN_LABEL) for name in names)

    modes = [mode + mode_suffix for mode in MODES]
    return [
        row
        for row in results["rows"]
        if row["group"] == group
        and all(mode in row and is_comparable(row[mode]["ms"]) for mode in modes)
    ]


def _iterate_sections(results: Results) -> Iterator[tuple[str, list[Row], str]]:
    """Yields the title, rows and mode suffix of each group: first eager, then as CUDA graphs."""
    for mode_suffix, group in itertools.product(("", CUDA_GRAPH_SUFFIX), _GROUP_TITLES):
        if rows := _get_timed_rows(results, group, mode_suffix):
            yield _GROUP_TITLES[group] + (", CUDA graph" if mode_suffix else ""), rows, mode_suffix


def _format_row(row: Row, mode_suffix: str) -> list[object]:
    baseline = get_fastest_baseline(row, "forward_backward" + mode_suffix)
    return [
        format_row_name(row["name"], row.get("contention")),
        row["size"],
        *format_time_cells(row, mode_suffix),
        f"{row['forward_backward']['roofline_ms']:.3g}",
        " / ".join(f"{row['peak_bytes'][name] / MIB:.0f}" for name in (AXATTN_LABEL, baseline)),
    ]


def _format_mean_speedups(rows: list[Row], mode_suffix: str) -> str:
    """Returns the geometric means, without the rows of modules or those timed under contention."""
    if not (rows := [row for row in rows if not row["is_module"] and "contention" not in row]):
        return ""
    forward, forward_backward = (
        geometric_mean(get_speedup(row, mode + mode_suffix) for row in rows) for mode in MODES
    )
    return f": {forward_backward:.1f}x forward + backward, {forward:.1f}x forward"
