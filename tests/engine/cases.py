"""Jobs for the executors' tests. They use float64, so that only a real fault can separate two results."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from fl_unlearn.data.samples import Samples, TensorSource
from fl_unlearn.engine.engine import Engine
from fl_unlearn.engine.hardware.ranks import Ranks
from fl_unlearn.engine.jobs import Job, Schedule
from fl_unlearn.objectives import Descent
from fl_unlearn.server.aggregation import apply_update
from fl_unlearn.settings.engine import EngineSettings
from fl_unlearn.tensors import weights_of
from tests.kit import seeded

SGD = partial(torch.optim.SGD, lr=0.1)
FLAT, IMAGE = (40,), (1, 12, 12)
UNEQUAL = (9, 1, 13, 4, 9)
SCHEDULE = Schedule(epochs=2, batch_size=4)
OPTIMIZERS = [
    SGD,
    partial(SGD, weight_decay=0.2),
    partial(SGD, momentum=0.9, weight_decay=0.1),
    partial(SGD, momentum=0.8, nesterov=True),
    partial(torch.optim.Adam, lr=0.01, eps=1e-4, weight_decay=0.1),
    partial(torch.optim.AdamW, lr=0.01, eps=1e-4, betas=(0.8, 0.9)),
]


class Weighted(Descent):
    def training_step(self, batch, batch_idx):
        x, y = batch
        return {"loss": functional.cross_entropy(self(x), y) * (1 + batch_idx) + self(-x).square().mean()}


def mlp(activation=nn.ReLU):
    """Wide enough that a few samples take the low-rank path in the first layer, and the fused in the last."""
    return nn.Sequential(nn.Linear(40, 90), activation(), nn.Linear(90, 3))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(1, 3, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(3, 10, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(10, 4, 1), nn.Flatten(), nn.Linear(16, 3),
    )  # fmt: skip


def make_jobs(
    make=mlp, shape=FLAT, sizes=UNEQUAL, schedule=SCHEDULE, objective=Descent, optimizer=SGD,
    own_starts=False, own_sources=False, dtype=torch.float64,
):  # fmt: skip
    generator = torch.Generator().manual_seed(0)
    network = seeded(make).to(dtype)
    x = torch.randint(4, (sum(sizes), *shape), generator=generator, dtype=torch.uint8)
    y = torch.randint(3, (sum(sizes),), generator=generator)
    decoding = torch.tensor([0.5, -0.7], dtype=dtype)
    source, start, built = TensorSource(x, y, *decoding), weights_of(network), objective(network, optimizer)
    jobs = []
    for client, rows in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        samples = Samples.of(TensorSource(x, y, *decoding) if own_sources else source, rows)
        begins = (
            {name: (weight * (1 + client / 10)).to(weight.dtype) for name, weight in start.items()}
            if own_starts
            else start
        )
        jobs.append(Job(str(client), samples, begins, built, schedule, client, len(rows) + 0.5))
    return jobs


def make_engine(jobs, notices=None, **settings):
    chosen = EngineSettings(**{"accelerator": "cpu"} | settings)
    listener = (lambda _: None) if notices is None else lambda notice: notices.append(notice.text)
    return Engine(jobs[0].objective.network, Ranks.start(chosen), chosen, listener)


def run(jobs, **settings):
    """The mean update with every client's own, and the engine's notices."""
    notices = []
    notes = {job.client: lambda _, update: update for job in jobs}
    return make_engine(jobs, notices, **settings).mean_update_and_summaries(jobs, notes), " ".join(notices)


def three_trainings(engine, jobs):
    """Three trainings from one start, with the same clients' names, and with other cohorts and lengths."""

    def training(rounds):
        weights, cohort = jobs[0].start, jobs[: 7 - 2 * rounds]
        for number in range(rounds):
            work = [replace(job, start=weights, key=job.key + 10 * rounds + number) for job in cohort]
            mean, updates = engine.mean_update_and_summaries(work, {"0": lambda _, update: update})
            weights = apply_update(weights, mean)
        return weights, updates

    return [partial(training, rounds) for rounds in (1, 2, 3)]


def assert_like_loop(jobs, words, **settings):
    expected, _ = run(jobs, executor="loop")
    result, notices = run(jobs, **{"executor": "batched"} | settings)
    assert words in notices
    assert "loop" in words or "loop" not in notices
    torch.testing.assert_close(result, expected, rtol=1e-7, atol=1e-10, check_device=False)
    return expected
