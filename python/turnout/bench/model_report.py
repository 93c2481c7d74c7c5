"""A whole model's results as a table."""

from rich.console import Console

from turnout.bench import tables
from turnout.bench.model_decode import ModelReport


def print_model(console: Console, model: ModelReport) -> None:
    console.print(
        f"\n{model.name}: one decode step at a context of {model.context}; weights: {model.weights}"
    )
    sizes = f"checkpoint {model.checkpoint_bytes / 1e9:.2f} GB"
    if model.peak_load_bytes is not None:
        excess = model.peak_load_bytes / model.checkpoint_bytes - 1
        sizes += f"; at most {model.peak_load_bytes / 1e9:.2f} GB reserved while loading ({excess:+.2%})"
    console.print(sizes)
    columns = ["batch", "us", "tokens/s", "floor", "share", "experts"]
    rows = []
    for result in model.results:
        time, floor = result.microseconds, result.floor_microseconds
        row = [f"{result.batch}{'' if result.accurate else ' FAILED'}", f"{time:.0f}"]
        row += f"{result.tokens_per_second:.1f}", f"{floor:.0f}", f"{floor / time:.0%}"
        row.append(f"{result.experts_touched:.1f}")
        if (stock := result.stock) is not None:
            row += f"{stock.microseconds:.0f}", f"{stock.microseconds / time:.2f}x", f"{stock.difference:.3f}"
        rows.append(row)
    stocks = [result.stock for result in model.results if result.stock is not None]
    tables.print_table(console, columns + ["transformers", "ratio", "difference"] * bool(stocks), rows)
    if stocks:
        variants = " or ".join(dict.fromkeys(stock.variant for stock in stocks))
        agreement = min(stock.agreement for stock in stocks)
        console.print(
            f"transformers {stocks[0].version}: experts expanded to bf16 ({variants}), eager attention, "
            f"not compiled; chooses at least {agreement:.1%} of the same experts"
        )
    for note in model.notes:
        console.print(note)
