"""Formats the results of the model benchmark as Markdown tables."""

from tabulate import tabulate

from ..result_files import AXATTN_LABEL, CUDA_GRAPH_SUFFIX, MIB, Results, Row, format_row_name

MODES = "inference", "training"
Cells = dict[str, str]  # one table row, by column heading


def _format_ms(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}"


def _format_model_rows(name: str, row: Row) -> list[Cells]:
    """Returns a table row for axattn's model and one for each baseline."""
    table = []
    for model in row["inference"]:
        title = f"**{name}**" if model == AXATTN_LABEL else model
        cells = {"Model": format_row_name(title, row.get("contention")), "Input": row["size"]}
        for mode_suffix, heading_suffix in (("", ""), (CUDA_GRAPH_SUFFIX, ", CUDA graph")):
            for mode in MODES:
                if model in (times := row.get(mode + mode_suffix, {})):
                    cells[f"{mode.capitalize()}{heading_suffix}, ms"] = _format_ms(times[model])
        cells["Saved, MiB"] = f"{row['saved_bytes'][model] / MIB:.0f}"
        cells["Peak, MiB"] = f"{row['peak_bytes'][model] / MIB:.0f}"
        table.append(cells)
    return table


def _format_fuse_rows(name: str, row: Row) -> list[Cells]:
    cells = {"Model": format_row_name(name, row.get("contention")), "Input": row["size"]}
    for mode in MODES:
        original_ms, fused_ms = row[mode]["original"], row[mode][AXATTN_LABEL]
        cells[f"{mode.capitalize()}, ms"] = f"{_format_ms(original_ms)} to {_format_ms(fused_ms)}"
        cells[f"Speedup, {mode}"] = f"{original_ms / fused_ms:.2f}x"
    return [cells]


def _format_module_rows(name: str, row: Row) -> list[Cells]:
    """Compares eager axattn with the eager baselines, and compiled axattn with all baselines."""
    title = format_row_name(name.split(". ")[-1], row.get("contention"))
    cells = {"Layer": title, "Input": row["size"]}
    for mode in MODES:
        times = row[mode]
        baselines = {model: ms for model, ms in times.items() if not model.startswith(AXATTN_LABEL)}
        eager_ms = min(ms for model, ms in baselines.items() if not model.endswith("compiled"))
        speedups = f"{eager_ms / times[AXATTN_LABEL]:.2f}x"
        if compiled_ms := times.get(f"{AXATTN_LABEL} compiled"):
            speedups += f"; {min(baselines.values()) / compiled_ms:.2f}x compiled"
        cells[f"{mode.capitalize()}, ms"] = _format_ms(times[AXATTN_LABEL])
        cells[f"Speedup, {mode}"] = speedups
    return [cells]


_ROW_FORMATTERS = {
    "models": _format_model_rows,
    "fuse": _format_fuse_rows,
    "modules": _format_module_rows,
}


def format_tables(results: Results) -> dict[str, str]:
    """Returns the tables "models", "fuse" and "modules"."""
    tables: dict[str, list[Cells]] = {table_name: [] for table_name in _ROW_FORMATTERS}
    for name, row in results["rows"].items():
        tables[row["table"]] += _ROW_FORMATTERS[row["table"]](name, row)
    return {
        table_name: tabulate(table, "keys", "github", disable_numparse=True)
        for table_name, table in tables.items()
    }


def format_summary(results: Results) -> str:
    failures = [f"- FAILED: {name}: {reason}" for name, reason in results["failures"].items()]
    return "\n\n".join(filter(None, [*format_tables(results).values(), "\n".join(failures)]))
