"""The batched paths that torch runs against the loop, and the loop against plain PyTorch."""

import random
from copy import deepcopy
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.data import Dataset

from fl_unlearn.data.samples import DatasetSource, Samples, TensorSource
from fl_unlearn.engine.executors.batching import feed
from fl_unlearn.engine.executors.batching import groups as batched
from fl_unlearn.engine.executors.fused.executor import FusedExecutor
from fl_unlearn.engine.executors.fused.linear import LowRank
from fl_unlearn.engine.jobs import Schedule
from fl_unlearn.objectives import Descent, EwcAscent, InverseLossAscent
from fl_unlearn.tensors import difference, weights_of
from tests.engine.cases import (
    IMAGE,
    OPTIMIZERS,
    SGD,
    Weighted,
    assert_like_loop,
    convolutional,
    make_engine,
    make_jobs,
    mlp,
    run,
)
from tests.kit import assert_identical

FUSED, SIDE_BY_SIDE, VMAP = "fused linear layers", "side by side", "with vmap"


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_gpu():
    with patch("fl_unlearn.engine.executors.choice._compiling_pays", return_value=False):
        yield


def test_the_loop_is_plain_pytorch():
    job = make_jobs()[0]
    network = deepcopy(job.objective.network)
    optimizer = SGD(network.parameters())
    for _, rows in job.batches():
        x, y = job.samples.source.take(rows)
        optimizer.zero_grad()
        functional.cross_entropy(network(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(run([job], executor="loop")[0][0], difference(weights_of(network), job.start))


def test_an_epoch_has_each_sample_once_in_an_order_of_its_own():
    job = make_jobs()[2]
    rows = [row for _, batch in job.batches() for row in batch.tolist()]
    assert sorted(rows[:13]) == sorted(rows[13:]) == job.samples.rows.tolist()
    assert rows[:13] != rows[13:]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(
    case=st.sampled_from(
        [
            ({}, FUSED),
            ({"make": convolutional, "shape": IMAGE}, SIDE_BY_SIDE),
            ({"objective": Weighted}, VMAP),
        ]
    ),
    sizes=st.lists(st.integers(1, 12), min_size=1, max_size=4),
    schedule=st.builds(
        Schedule, st.integers(1, 2), st.sampled_from([2, 3, 5, 10**9]), st.none() | st.integers(1, 5)
    ),
    optimizer=st.sampled_from(OPTIMIZERS),
    own_starts=st.booleans(),
    own_sources=st.booleans(),
)
def test_batched_jobs_give_the_loops_updates(case, **options):
    assert_like_loop(jobs := make_jobs(**case[0], **options), case[1])
    for job in jobs:
        sizes = [len(rows) for _, rows in job.batches()]
        assert (job.steps, job.work) == (len(sizes), sum(sizes))


@pytest.mark.parametrize("optimizer", OPTIMIZERS[:4])
def test_small_clients_take_the_low_rank_path(optimizer, monkeypatch):
    finished, finish = [], LowRank.finish
    monkeypatch.setattr(LowRank, "finish", lambda self: finished.append(self) or finish(self))
    assert_like_loop(make_jobs(sizes=(9, 1, 4), optimizer=optimizer), FUSED, executor="auto")
    assert len(finished) == 1


def test_asynchronous_jobs_that_share_a_start_take_it_too(monkeypatch):
    clients, finish = [], LowRank.finish
    monkeypatch.setattr(LowRank, "finish", lambda self: clients.append(len(self.inputs)) or finish(self))
    jobs = make_jobs(sizes=(3, 4, 5, 6, 7, 8), own_starts=True)
    assert_like_loop([*jobs[:2], *(replace(job, start=jobs[2].start) for job in jobs[2:])], FUSED)
    assert clients == [4]


class Handwritten(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.first, self.second = nn.Conv2d(1, 4, 3), nn.Conv2d(4, 6, 3, padding="same", groups=2, bias=False)
        self.head = nn.Linear(24, 3)
        self.register_buffer("count", torch.tensor(3))

    def forward(self, x):
        x = x.view(-1, 1, 12, 12) / 2 - 0.1
        x = functional.relu(functional.max_pool2d(self.first(x), 2), inplace=True)
        x = functional.avg_pool2d(functional.leaky_relu(self.second(x), 0.2, inplace=True), 2)
        x = functional.dropout(x.view(x.size(0), -1), 0.0, self.training)
        return functional.log_softmax(self.head(torch.tanh(x)), dim=1)


def test_a_users_own_class_gets_the_fast_path():
    jobs = make_jobs(Handwritten, (144,), optimizer=OPTIMIZERS[2])
    assert_like_loop(jobs, SIDE_BY_SIDE, executor="auto")


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [
            nn.Conv2d(2, 3, 5, padding=(2, 1)),
            nn.MaxPool2d(2),
            nn.Conv2d(3, 3, 3, padding=1),
            nn.MaxPool2d(2),
        ],
        lambda: [nn.Conv2d(2, 3, 3, stride=2, dilation=2), nn.GELU(), nn.MaxPool2d(2, ceil_mode=True)],
        lambda: [nn.MaxPool2d(2), nn.Conv2d(2, 3, (2, 3)), nn.ReLU(inplace=True), nn.MaxPool2d(2)],
        lambda: [nn.Conv2d(2, 3, 3), nn.Sigmoid(), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
        lambda: [nn.Conv2d(2, 3, 1), nn.MaxPool2d(2, 1)],
        lambda: [
            nn.Flatten(),
            nn.Linear(286, 32),
            nn.Unflatten(1, (2, 4, 4)),
            nn.Conv2d(2, 3, 1),
            nn.MaxPool2d(2),
        ],
    ],
)
def test_convolutions_of_every_geometry(layers):
    def make():
        return nn.Sequential(*layers(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))

    assert_like_loop(make_jobs(make, (2, 11, 13)), SIDE_BY_SIDE)


class Smoothed(Descent):
    def loss(self, output, y):
        return functional.cross_entropy(output, y, label_smoothing=0.3, reduction="sum") + output.mean() ** 2


class Penalised(Descent):
    def loss(self, output, y):
        return super().loss(output, y) + sum(weight.square().sum() for weight in self.parameters()) / 10


class TwoRates(Descent):
    def configure_optimizers(self):
        first, _, last = self.network
        groups = [{"params": first.parameters(), "lr": 0.3}, {"params": last.parameters(), "momentum": 0.5}]
        return {"optimizer": SGD(groups)}


def ewc(network, optimizer):
    anchor = weights_of(network)
    fisher = {name: weight.abs() for name, weight in anchor.items()}
    return EwcAscent(network, optimizer, anchor=anchor, fisher=fisher, strength=5, clip=0.5)


def class_weighted(network, optimizer):
    return Descent(network, optimizer, nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]).double()))


@pytest.mark.parametrize(
    ("objective", "path"),
    [
        (InverseLossAscent, FUSED),
        (Smoothed, FUSED),
        (class_weighted, FUSED),
        (TwoRates, FUSED),
        (ewc, VMAP),
        (Penalised, VMAP),
        (Weighted, VMAP),
    ],
)
def test_objectives_are_obeyed(objective, path):
    mean, _ = assert_like_loop(make_jobs(objective=objective), path)
    assert not torch.allclose(mean["0.weight"], run(make_jobs())[0][0]["0.weight"])


def test_ignored_labels_count_for_nothing():
    jobs = make_jobs(sizes=(8, 8))
    jobs[0].samples.source.y[[0, 9, 10]] = -100
    assert_like_loop(jobs, FUSED)


class Tangled(nn.Module):
    """Tied and frozen weights, a buffer, and a skip connection."""

    def __init__(self):
        super().__init__()
        self.inner, self.again, self.head = nn.Linear(40, 40), nn.Linear(40, 40), nn.Linear(40, 3)
        self.again.weight = self.inner.weight
        self.head.bias.requires_grad_(False)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.register_buffer("offset", torch.ones(40))

    def forward(self, x):
        return self.head(x + self.gain * self.again(self.inner(x - self.offset).relu()))


def test_vmap_takes_what_is_no_chain():
    assert_like_loop(make_jobs(Tangled, optimizer=OPTIMIZERS[2], own_starts=True), VMAP)


class Noisy(Dataset):
    def __init__(self, samples):
        self.x, self.y = samples.take()

    def __getitem__(self, index):
        return self.x[index] + torch.randn(40) + random.random() + np.random.rand(), self.y[index]


def test_a_data_set_that_augments_gets_the_loops_draws():
    jobs = make_jobs()
    for at in (0, 2):
        jobs[at] = replace(
            jobs[at], samples=Samples.of(DatasetSource(Noisy(jobs[at].samples)), len(jobs[at].samples))
        )
    state = torch.get_rng_state()
    assert_like_loop(jobs, FUSED)
    assert torch.equal(state, torch.get_rng_state())


def test_large_clients_with_their_own_sources_are_read_batch_by_batch(monkeypatch):
    monkeypatch.setattr(feed, "POOLED_BYTES", 0)
    assert_like_loop(make_jobs(own_sources=True), FUSED)


@pytest.mark.parametrize("pooled_bytes", [0, 1 << 20])
def test_clients_with_plain_tensors_of_their_own(pooled_bytes, monkeypatch):
    monkeypatch.setattr(feed, "POOLED_BYTES", pooled_bytes)
    shared = make_jobs()
    own = [replace(job, samples=replace(job.samples, source=decoded(job.samples.source))) for job in shared]
    assert_identical(run(own)[0][0], run(shared)[0][0])


def decoded(source):
    return TensorSource(source.decode(source.x), source.y)


@pytest.mark.parametrize(
    ("make", "words"), [(mlp, FUSED), (lambda: mlp(partial(nn.Dropout, 0.5)), VMAP)], ids=["plain", "dropout"]
)
def test_joined_samples_are_read_at_once_as_a_shadows_are(make, words, monkeypatch):
    monkeypatch.delattr(feed, "_SeededReader")
    first, second, *others = make_jobs(make)
    joined = replace(first, samples=Samples.joined([second.samples, make_jobs(make)[0].samples]))
    assert not isinstance(joined.samples.source, TensorSource)
    assert_like_loop([joined, *others], words)


@pytest.mark.parametrize("case", [{}, {"make": convolutional, "shape": IMAGE}, {"objective": Weighted}])
def test_the_bits_depend_on_the_jobs_alone(case):
    jobs = make_jobs(**case, dtype=torch.float32)
    starts = deepcopy(jobs[0].start)
    engine = make_engine(jobs, executor="batched")
    first = engine.mean_update(jobs)
    engine.mean_update(jobs[1:3])
    make_engine(jobs, executor="loop").mean_update(jobs)
    notes = {"0": lambda _, update: {name: change.zero_() for name, change in update.items()}}
    assert_identical(engine.mean_update_and_summaries(jobs, notes)[0], first)
    assert_identical(jobs[0].start, starts)


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("case", [{}, {"make": convolutional, "shape": IMAGE}, {"objective": Weighted}])
def test_bf16_is_close_to_full_precision_but_not_equal(case, executor):
    jobs = make_jobs(**case, sizes=(8, 5), schedule=Schedule(1, 4), dtype=torch.float32)
    (full, _), (half, notices) = run(jobs, executor=executor), run(jobs, executor=executor, precision="bf16")
    exact, rough = (torch.cat([change.flatten() for change in mean.values()]) for mean, _ in (full, half))
    assert rough.dtype == torch.float32
    assert f"Executor: {executor}" in notices
    assert 1e-4 < (rough - exact).norm() / exact.norm() < 0.15


def test_small_groups_give_the_same_updates(monkeypatch):
    monkeypatch.setattr(batched, "CPU_BYTES", 1)
    assert_like_loop(make_jobs(partial(mlp, nn.SiLU)), FUSED)


@pytest.mark.parametrize(
    ("fitting", "words"), [(2, "fewer clients"), (0, "loop, because the device's memory")]
)
def test_groups_shrink_when_memory_is_short(fitting, words, monkeypatch):
    train = FusedExecutor.train

    def cramped(self, jobs):
        if len(jobs) > fitting:
            raise torch.OutOfMemoryError
        return train(self, jobs)

    monkeypatch.setattr(FusedExecutor, "train", cramped)
    assert_like_loop(make_jobs(), words)
