"""The compiled kernels, against the loop."""

import gc
import os
import platform
import subprocess
import sys
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from fl_unlearn.data.samples import DatasetSource, Samples, TensorSource
from fl_unlearn.engine.executors import choice
from fl_unlearn.engine.executors.batching import groups
from fl_unlearn.engine.executors.compiled import executor
from fl_unlearn.engine.executors.compiled import plan as planning
from fl_unlearn.engine.jobs import Schedule
from fl_unlearn.errors import DivergenceError
from tests.engine.cases import (
    FLAT,
    IMAGE,
    OPTIMIZERS,
    assert_like_loop,
    convolutional,
    make_engine,
    make_jobs,
    mlp,
    run,
)
from tests.engine.test_executors import Noisy, TwoRates
from tests.kit import assert_identical

COMPILED = "compiled kernels"


class Residual(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d, frozen=()):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), norm(4), nn.ReLU(inplace=True))
        self.branch = nn.Sequential(nn.Conv2d(4, 4, 3, padding="same"), norm(4), nn.Dropout2d(0.3))
        self.head = nn.Sequential(nn.Dropout(0.2, inplace=True), nn.Linear(36, 5), nn.BatchNorm1d(5))
        self.last = nn.Sequential(nn.LayerNorm(5), nn.Dropout(0.1), nn.Linear(5, 3))
        for name in frozen:
            self.get_submodule(name).requires_grad_(False)

    def forward(self, x):
        x = self.stem(x)
        out = self.branch(x)
        out += x
        both = functional.max_pool2d(out, 2) + functional.avg_pool2d(x, 2)
        return self.last(self.head(both.view(len(x), -1)))


NETWORKS = [
    (mlp, FLAT),
    (convolutional, IMAGE),
    (Residual, IMAGE),
    (partial(Residual, partial(nn.GroupNorm, 2)), IMAGE),
    (partial(Residual, partial(nn.BatchNorm2d, affine=False), frozen=["stem", "head"]), IMAGE),
]


def corrected(jobs):
    """The jobs with SCAFFOLD's corrections, but for the first."""
    trained = [name for name, weight in jobs[0].objective.network.named_parameters() if weight.requires_grad]
    return jobs[:1] + [
        replace(job, correction={name: job.start[name].sin() * job.key / 9 for name in trained})
        for job in jobs[1:]
    ]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    network=st.sampled_from(NETWORKS),
    sizes=st.lists(st.sampled_from([3, 6, 9, 10, 15]), min_size=1, max_size=4),
    schedule=st.builds(
        Schedule,
        st.integers(1, 2),
        st.sampled_from([6, 10**9]),
        st.none() | st.integers(1, 4),
        proximal=st.sampled_from([0, 0.5]),
    ),
    optimizer=st.sampled_from(OPTIMIZERS),
    is_corrected=st.booleans(),
    own_starts=st.booleans(),
    own_sources=st.booleans(),
)
def test_a_graph_gives_the_loops_updates(network, is_corrected, **options):
    jobs = make_jobs(*network, **options)
    assert_like_loop(corrected(jobs) if is_corrected else jobs, COMPILED)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    channels=st.tuples(*[st.sampled_from([1, 3, 8, 19, 37])] * 3),
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.tuples(st.integers(1, 2), st.integers(1, 2)),
    padding=st.tuples(st.integers(0, 2), st.integers(0, 2)),
    bias=st.booleans(),
    after=st.sampled_from(
        [
            [],
            [nn.MaxPool2d(2)],
            [nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
            [nn.MaxPool2d((2, 1), 1), nn.ReLU()],
            [nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)],
            [nn.AvgPool2d(2, 1)],
        ]
    ),
    optimizer=st.sampled_from(OPTIMIZERS[::2]),
)
def test_convolutions_of_every_geometry(channels, kernel, stride, padding, bias, after, optimizer):
    def make():
        first, second = (nn.Conv2d(*channels[n : n + 2], kernel, stride, padding, bias=bias) for n in (0, 1))
        layers = first, *after, second, *after, nn.AdaptiveAvgPool2d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(channels[2], 3))

    assert_like_loop(make_jobs(make, (channels[0], 27, 28), (3, 2), optimizer=optimizer), COMPILED)


class Forked(nn.Module):
    """Its convolution has a second reader, so the pooling cannot join it."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(40, 32), nn.Conv2d(2, 3, 1)

    def forward(self, x):
        x = self.second(self.first(x).view(-1, 2, 4, 4))
        return functional.max_pool2d(x, 4).flatten(1) + x.mean((2, 3))


def wide():
    """Its products have several blocks of rows, of depth and of columns."""
    return nn.Sequential(nn.Linear(40, 230), nn.ReLU(), nn.Linear(230, 110), nn.ReLU(), nn.Linear(110, 3))


def with_frozen_filters():
    network = convolutional()
    network[3].weight.requires_grad_(False)
    return network


@pytest.mark.parametrize(
    "case",
    [
        {"make": Forked},
        {"objective": TwoRates},
        {"make": with_frozen_filters, "shape": IMAGE},
        {"make": wide, "sizes": (401, 7), "schedule": Schedule(1, 200)},
        {"make": wide, "optimizer": OPTIMIZERS[2]},
        {"make": Residual, "shape": IMAGE, "sizes": (13, 7), "schedule": Schedule(2, 6, even=True)},
        {"make": convolutional, "shape": IMAGE, "schedule": Schedule(2, 4, augment=("crop", "flip"))},
    ],
)
def test_other_graphs_and_schedules(case):
    assert_like_loop(make_jobs(**case), COMPILED)


def test_a_data_set_that_draws_beside_dropout_gets_the_loops_draws():
    jobs, state = make_jobs(partial(mlp, nn.Dropout)), torch.get_rng_state()
    jobs[0] = replace(jobs[0], samples=Samples.of(DatasetSource(Noisy(jobs[0].samples)), 9))
    assert_like_loop(jobs, COMPILED)
    assert torch.equal(state, torch.get_rng_state())


def test_ignored_labels_count_for_nothing():
    jobs = make_jobs(sizes=(8, 8))
    jobs[0].samples.source.y[[0, 9, 10]] = -100
    assert_like_loop(jobs, COMPILED)


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_that_is_no_class_fails_as_on_the_loop(label):
    jobs = make_jobs(sizes=(8, 8))
    jobs[0].samples.source.y[11] = label
    with pytest.raises(IndexError, match="out of bounds"):
        run(jobs)


@pytest.mark.parametrize(("make", "shape"), NETWORKS[:3])
def test_nan_in_one_input_is_not_lost(make, shape):
    jobs = make_jobs(make, shape, (4, 4))
    x, y = jobs[1].samples.take()
    x.view(-1)[5] = torch.nan
    jobs[1] = replace(jobs[1], samples=Samples.of(TensorSource(x, y), 4))
    with pytest.raises(DivergenceError, match="Client '1'"):
        run(jobs)


def test_a_client_gets_the_same_bits_in_any_company_and_on_any_threads(monkeypatch):
    jobs, threads = make_jobs(Residual, IMAGE, (8, 6, 8), dtype=torch.float32), torch.get_num_threads()
    together = run(jobs, threads=2)[0][1]["1"]
    assert_identical(run(jobs[1:2], threads=1)[0][1]["1"], together)
    monkeypatch.setattr(groups, "CPU_BYTES", 1)
    assert_identical(run(jobs[::-1], threads=threads)[0][1]["1"], together)


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ({}, {"revision": 2}, "fused linear layers"),
        ({"dtype": torch.float32}, {"precision": "bf16"}, "fused linear layers"),
        ({"make": partial(mlp, nn.Tanh)}, {}, "fused linear layers"),
        ({"make": Residual, "shape": IMAGE, "sizes": (5, 4)}, {"executor": "batched"}, "with vmap"),
    ],
    ids=["an earlier revision", "bf16", "no rule", "a lone sample under BatchNorm"],
)
def test_what_the_kernels_cannot_do_goes_elsewhere(case, options, words):
    assert words in run(make_jobs(**case), **options)[1]


def test_a_large_model_needs_enough_samples_and_memory(monkeypatch):
    monkeypatch.setattr(choice, "SMALL_CPU_WEIGHTS", 0)
    monkeypatch.setattr(choice, "WEIGHTS_PER_SAMPLE", 200)
    few, many = (make_jobs(sizes=(size,) * torch.get_num_threads()) for size in (9, 10))
    assert COMPILED not in run(few)[1]
    assert COMPILED in run(many)[1]
    monkeypatch.setattr(executor, "MOST_BYTES", 1 << 16)
    assert COMPILED not in run(many)[1]


@pytest.mark.parametrize(("limit", "value"), [("MOST_PIXELS", 500), ("MOST_BYTES", 1 << 15)])
def test_a_batch_that_is_too_large_is_refused_before_it_is_planned(limit, value, monkeypatch):
    monkeypatch.setattr(executor, limit, value)
    with patch.object(executor, "plan", wraps=executor.plan) as plan:
        assert_like_loop(make_jobs(convolutional, IMAGE), "side by side")
    plan.assert_not_called()


def test_only_one_large_plan_is_kept(monkeypatch):
    monkeypatch.setattr(planning, "SMALL_PLAN", 0)
    plans = []
    monkeypatch.setattr(
        executor, "plan", lambda recipe: plans.append(weakref.ref(made := planning.plan(recipe))) or made
    )
    for size in (2, 3, 4):
        run(make_jobs(schedule=Schedule(1, size)))
    gc.collect()
    assert [plan() is not None for plan in plans] == [False, False, True]


def test_without_numbas_compiler_another_path_trains(monkeypatch):
    monkeypatch.setattr(executor.machine, "IS_ENABLED", False)
    assert_like_loop(make_jobs(), "fused linear layers")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not fork by default")
def test_on_one_thread_a_forked_process_can_train_too():
    program = """
import multiprocessing
from tests.engine.cases import make_jobs, run
assert "compiled kernels" in run(make_jobs())[1]
child = multiprocessing.get_context("fork").Process(target=run, args=[make_jobs()], daemon=True)
child.start()
child.join(120)
assert child.exitcode == 0
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


class Configured(nn.Linear):
    def __init__(self):
        super().__init__(40, 3)
        self.config = SimpleNamespace(rectifies=False)

    def forward(self, x):
        return super().forward(x.relu() if self.config.rectifies else x)


def with_dropout():
    return nn.Sequential(nn.Linear(40, 9), nn.Dropout(0.1), nn.Linear(9, 3))


@pytest.mark.parametrize(
    ("make", "change", "traces"),
    [
        (with_dropout, lambda network: None, 1),
        (with_dropout, lambda network: network[0].requires_grad_(False), 1),
        (with_dropout, lambda network: setattr(network[1], "p", 0.5), 2),
        (with_dropout, lambda network: network.__setitem__(1, nn.ReLU()), 2),
        (Configured, lambda network: setattr(network.config, "rectifies", True), 2),
    ],
)
def test_an_objective_is_traced_again_only_if_its_network_may_have_changed(make, change, traces):
    jobs = make_jobs(make)
    with patch.object(choice, "trace", wraps=choice.trace) as trace:
        assert_like_loop(jobs, COMPILED)
        change(jobs[0].objective.network)
        assert_like_loop(jobs, COMPILED)
    assert trace.call_count == traces


def test_an_update_holds_only_its_own_numbers_since_ranks_send_whole_storages():
    (_, updates), _ = run(make_jobs())
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in updates["0"].values())


def test_clients_train_once_and_give_one_sum_whether_or_not_their_updates_are_kept():
    jobs = make_jobs()
    with patch.object(executor.machine, "train", wraps=executor.machine.train) as train:
        assert_identical(make_engine(jobs).mean_update(jobs), run(jobs)[0][0])
    assert train.call_count == 2


def test_clients_with_bytes_and_with_floats_train_in_one_group():
    jobs = make_jobs()
    jobs[2] = replace(jobs[2], samples=Samples.from_tensors(*jobs[2].samples.take()))
    assert_like_loop(jobs, COMPILED)


def test_on_a_cpu_with_narrower_registers_and_without_changing_torchs_threads():
    program = """
import torch
from tests.engine.cases import IMAGE, assert_like_loop, convolutional, make_jobs
assert_like_loop(make_jobs(convolutional, IMAGE), "compiled kernels", threads=3)
assert torch.get_num_threads() == 3
"""
    variables = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if platform.machine() == "x86_64":
        variables |= {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "-avx,-avx512f"}
    subprocess.run([sys.executable, "-c", program], check=True, env=variables)
