"""Trainings that run together, against the same ones alone."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from fl_unlearn.data.samples import DatasetSource, Samples
from fl_unlearn.engine import engine as engine_module
from fl_unlearn.engine.engine import Cost
from fl_unlearn.errors import DivergenceError, InputError
from tests.engine.cases import Weighted, make_engine, make_jobs, mlp, three_trainings


class Counting(nn.Linear):
    """It changes a buffer that the engine first takes for a constant."""

    def __init__(self):
        super().__init__(40, 3)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += len(x) * self.training
        return super().forward(x)


def normalised():
    return nn.Sequential(nn.Linear(40, 6), nn.BatchNorm1d(6), nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ({}, "compiled kernels"),
        ({"make": normalised, "sizes": (8, 6, 12, 4, 8)}, "compiled kernels"),
        ({"make": partial(mlp, nn.Tanh)}, "fused linear layers"),
        ({"objective": Weighted}, "vmap"),
        ({"make": Counting}, "loop"),
    ],
)
def test_each_training_gets_its_own_results_and_the_cost_is_the_sum(case, words):
    jobs, notices = make_jobs(**case), []
    alone, shared = (make_engine(jobs, notices, executor="batched") for _ in range(2))
    expected = [task() for task in three_trainings(alone, jobs)]
    found = shared.together(three_trainings(shared, jobs))
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-10)
    assert shared.cost == alone.cost
    assert all(words in notice for notice in notices)


def test_a_training_that_begins_a_bill_of_its_own_keeps_it():
    engine = make_engine(jobs := make_jobs())

    def billed(count):
        engine.cost = cost = Cost()
        engine.mean_update(jobs[:count])
        return cost.samples_processed

    assert engine.together([partial(billed, 1), partial(billed, 3)]) == [2 * 9, 2 * (9 + 1 + 13)]


def test_one_executor_gets_the_clients_of_all_that_have_not_ended(monkeypatch):
    jobs, counts, execute = make_jobs(), [], engine_module.execute
    monkeypatch.setattr(
        engine_module, "execute", lambda own, *rest: counts.append(len(own)) or execute(own, *rest)
    )
    engine = make_engine(jobs)
    engine.together(three_trainings(engine, jobs))
    assert counts == [5 + 3 + 1, 3 + 1, 1]


@pytest.mark.parametrize("error", [DivergenceError, InputError])
def test_a_failure_ends_all_the_trainings(error):
    jobs, ended = make_jobs(), []
    engine, own = make_engine(jobs), jobs[0].samples
    infinite = replace(own.source, scale=torch.tensor(torch.inf).double())
    source = infinite if error is DivergenceError else DatasetSource(["text"] * 36)

    def endless():
        try:
            while True:
                engine.mean_update(jobs[1:])
        finally:
            ended.append(True)

    with pytest.raises(error):
        engine.together(
            [lambda: engine.mean_update([replace(jobs[0], samples=Samples.of(source, own.rows))]), endless]
        )
    assert ended
