"""Draws docs/speed.svg from the last run of the speed benchmark."""

import json

from matplotlib import pyplot

from benchmarks.harness import RESULTS

measured = json.loads((RESULTS / "SigLIP base, 16 images.json").read_text())
best = {}
for name, point in sorted(measured.items(), key=lambda pair: pair[1][0]):
    if "portable" not in name:
        best[name.split(",")[0]] = point
best = dict(sorted(best.items(), key=lambda pair: pair[1][0]))

pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "vitpack", "font.size": 10})
figure, (speed, drift) = pyplot.subplots(1, 2, sharey=True, figsize=(9, 3.4), layout="constrained")
colours = ["#0b6bcb" if name.startswith("vitpack") else "#9aa3ad" for name in best]
bars = speed.barh(list(best), [rate for rate, _ in best.values()], color=colours)
speed.bar_label(bars, fmt="%.1f", padding=3)
speed.set_title("Images a second")
bars = drift.barh(list(best), [max(0, 1 - cosine) for _, cosine in best.values()], color=colours)
drift.bar_label(bars, [f"{cosine:.4f}" for _, cosine in best.values()], padding=3)
drift.set_title("Drift from float32 (worst cosine)")
for axes in (speed, drift):
    axes.margins(x=0.2)
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
figure.savefig("docs/speed.svg", metadata={"Date": None, "Creator": None})
figure.savefig(RESULTS / "speed.png")
