"""The Knot paper's comparison on FEMNIST: what an erasure costs with and without clusters.

python -m benchmarks.knot_comparison DATA [key=value ...] [--out FILE] [--seeds ...] [--figure FILE]

DATA is FEMNIST in LEAF's format. Designs and seeds that `--out` already has are not run again, so
several processes can share the work by `--seeds`.
"""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.trials import interval, resumed, runtime_for
from fl_unlearn.data.request import Request
from fl_unlearn.data.samples import Samples
from fl_unlearn.events import Measured
from fl_unlearn.keys import generator
from fl_unlearn.knot.cluster import cluster_records
from fl_unlearn.report.figures.canvas import ACCENT, INK, styled
from fl_unlearn.run.configuration import configure
from fl_unlearn.tensors import weights_of
from fl_unlearn.training.modes import train
from fl_unlearn.unlearning.unlearn import unlearn

# The paper's shares of 250 writers, for 201. Every design has 20 rounds, of which clusters merge in two.
COMMON = """data.clients=201 train.clients_per_round=160 clock.minimum=120 train.rounds=18 knot.merge_rounds=2
data.validation=0 clock.stop_accuracy=null backdoor.fraction=0 train.evaluate_every=1 engine.threads=1"""
UNCLUSTERED = "train.mode=async train.rounds=20 knot.merge_rounds=0 train.history_megabytes=0"
# Every round is replayed, and the mean update is rescaled, as in the code of FedEraser's authors.
FEDERASER = "train.history=[lengths] train.lengths_every=1 federaser.rescale=mean"
DESIGNS = {
    "No clusters": ("retrain", UNCLUSTERED, INK),
    "Random clusters": ("knot", "knot.clustering=random", "#11936f"),
    "The paper's Knot": ("knot", "knot.clustering=optimal", "#e07b00"),
    "Gradual joining": ("knot", "knot.clustering=random knot.join_rounds=12", ACCENT),
    "FedEraser": ("federaser", f"{UNCLUSTERED} {FEDERASER}", "#c2479a"),
}
TARGETS = (0.60, 0.68)


def on_own_writers(runtime):
    """The runtime with a test set of only the writers that train."""
    data = runtime.data
    rows = np.concatenate([data.test_rows[writer] for writer in data.clients if writer in data.test_rows])
    return replace(runtime, data=replace(data, test=Samples.of(data.test.source, rows)))


def requests_for(state, seed):
    """Each request, with the share of its kind that it stands for: a client of each cluster, and any two."""
    clients, draw = sorted(state.members), generator(seed, "erased")
    pair = [clients[at] for at in draw.choice(len(clients), 2, replace=False)]
    is_clustered = "clusters" in state.history.keeps
    groups = [own["members"] for own in cluster_records(state.history)] if is_clustered else [clients]
    return [([own[draw.integers(len(own))]], len(own) / len(clients)) for own in groups] + [(pair, 1.0)]


def erasures(design, seed, root, overrides):
    """A row for each erasure, all from the same federation at the request's round."""
    method, words, _ = DESIGNS[design]
    words = [*f"{COMMON} {words} seed={seed}".split(), f"data.root={root}", *overrides]
    runtime, events = on_own_writers(runtime_for(configure("knot/femnist", words))), []
    settings, runtime.engine.listener = runtime.settings, events.append
    state = runtime.start(weights_of(runtime.engine.network))
    training = runtime.training(range(settings.train.rounds))
    if method == "retrain":  # it uses nothing of the first training
        state = replace(state, training=training)
    else:
        left = settings.train.rounds - settings.request.round
        state = train(state, training, replace(runtime, quiet=True), left)
    for clients, share in requests_for(state, seed):
        events.clear()
        figures = unlearn(state, Request.of(clients), method, runtime).provenance.figures
        logged = (event.values for event in events if isinstance(event, Measured))
        curve = [(own["simulated_seconds"], own["test_accuracy"]) for own in logged]
        yield {"erased": clients, "share": share, "curve": curve, "work": figures["samples_processed"]}


def seconds_to(target, curve):
    """The time from which the accuracy stays at the target or above. If it never does, NaN."""
    reached = float("nan")
    for seconds, accuracy in reversed(curve):
        if accuracy < target:
            break
        reached = seconds
    return reached


def by_seed(rows, design, erased, figure):
    """For each seed, the expectation of `figure(row)` over the clients that might be erased."""
    own = [row for row in rows if row["case"] == design and len(row["erased"]) == erased]
    seeds = sorted({row["seed"] for row in own})
    return np.array([sum(r["share"] * figure(r) for r in own if r["seed"] == seed) for seed in seeds])


FIGURES = {
    **{f"Seconds to {t:.0%}": (lambda row, t=t: seconds_to(t, row["curve"]), 0) for t in TARGETS},
    "Seconds to the end": (lambda row: row["curve"][-1][0], 0),
    "Thousands of samples": (lambda row: row["work"] / 1000, 0),
    "Final accuracy, %": (lambda row: 100 * row["curve"][-1][1], 1),
}


def show(rows, erased):
    print(f"\n| {erased} erased | {' | '.join(FIGURES)} |\n|---|{'---:|' * len(FIGURES)}")

    def line(name, values):
        cells = (interval(values(figure), digits) for figure, digits in FIGURES.values())
        print(f"| {name} | {' | '.join(cells)} |")

    for design in DESIGNS:
        line(design, lambda figure, design=design: by_seed(rows, design, erased, figure))
    for design, other in (
        ("The paper's Knot", "Random clusters"),
        ("Gradual joining", "Random clusters"),
        ("Gradual joining", "No clusters"),
    ):
        line(
            f"*{design}, less {other.lower()}*",
            lambda f, a=design, b=other: by_seed(rows, a, erased, f) - by_seed(rows, b, erased, f),
        )


def draw(rows, path):
    """Accuracy against the time since the request, as in the paper. A curve keeps its last value."""
    times = np.linspace(0, 2600, 261)

    def resampled(row):
        seconds, accuracies = np.array(row["curve"]).T
        return 100 * accuracies[np.searchsorted(seconds, times, side="right") - 1]

    with styled():
        figure = Figure(figsize=(9, 3.6), layout="constrained")
        for erased, axes in enumerate(figure.subplots(1, 2, sharey=True), start=1):
            for design, (_, _, colour) in DESIGNS.items():
                curves = by_seed(rows, design, erased, resampled)
                axes.plot(times, curves.mean(0), color=colour, label=design)
                axes.fill_between(times, curves.min(0), curves.max(0), color=colour, alpha=0.12, lw=0)
            axes.axhline(100 * TARGETS[0], color=INK, lw=0.6, ls=":")
            title = "One writer erased" if erased == 1 else "Two writers erased"
            axes.set(title=title, xlabel="Simulated seconds since the request", ylim=(30, 78))
        figure.axes[0].set_ylabel("Test accuracy (%)")
        figure.axes[0].legend(loc="lower right")
        figure.savefig(path, dpi=130)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--out", type=Path, default=Path("runs/knot_comparison.jsonl"))
    parser.add_argument("--figure", type=Path)
    given = parser.parse_args()
    measure = partial(erasures, root=given.data, overrides=given.overrides)
    rows = resumed(given.out, list(DESIGNS), given.seeds, measure)
    for erased in (1, 2):
        show(rows, erased)
    if given.figure:
        draw(rows, given.figure)


if __name__ == "__main__":
    main()
