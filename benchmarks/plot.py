"""The picture of bandwidth across sizes."""

from aiordma._base.log import size_text


def draw(rows: dict[int, dict[str, float]], path: str) -> None:
    import matplotlib

    matplotlib.use("agg")
    matplotlib.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "aiordma"}
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8.5, 4.5), layout="constrained")
    for name in next(iter(rows.values())):
        width = 3 if name == "aiordma" else 1.2
        axes.loglog(list(rows), [row[name] for row in rows.values()], ".-", label=name, lw=width)
    axes.set_xticks(list(rows), map(size_text, rows), fontsize=8)
    axes.minorticks_off()
    axes.set(
        xlabel="Message size", ylabel="GB/s", title="One way, between two processes on one host"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None} if path.endswith("svg") else None)
