"""Trains a graph of known operations under cross-entropy, with a client on each thread of a CPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer
from fl_unlearn.engine.executors.batching.stacks import shares_of
from fl_unlearn.engine.executors.batching.tracing import Graph, NoFastPath
from fl_unlearn.engine.executors.compiled import machine
from fl_unlearn.engine.executors.compiled.inputs import Inputs, copied_numbers
from fl_unlearn.engine.executors.compiled.machine import Variable
from fl_unlearn.engine.executors.compiled.plan import Plan, Recipe, plan
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.jobs import Group, Job, batch_slices
from fl_unlearn.tensors import Tensors, widen

MOST_BYTES = 1 << 30
"""What the clients that train at one time may take, for their inputs, weights and activations."""


@dataclass(frozen=True)
class CompiledExecutor:
    """A `BatchedExecutor` whose threads each run a `Plan` for one client after another."""

    graph: Graph
    plan: Plan
    place: Placement
    rows: dict[int, Tensor] = field(default_factory=dict)
    """The latest group's starts and corrections, packed, by their ids."""
    description = (
        "with compiled kernels and a client on each thread, because the model is a graph of known layers"
    )

    @classmethod
    def of(
        cls, jobs: Sequence[Job], graph: Graph, optimizers: Mapping[str, BatchedOptimizer], place: Placement
    ) -> "CompiledExecutor":
        """Raises `NoFastPath` if the graph or the jobs do not fit."""
        start, schedule = jobs[0].start, jobs[0].schedule
        names = [*graph.weights, *(name for op in graph.ops for name in op.statistics)]
        if not start.keys() >= {*names, *graph.counters} or len({start[name].dtype for name in names}) > 1:
            raise NoFastPath
        counts, dtype = {len(job.samples) for job in jobs}, start[names[0]].dtype
        last = (batch_slices(count, schedule.batch_size, schedule.even)[-1] for count in counts)
        # A lone sample is normalised by the running statistics.
        if any(op.kind == "batch_norm" for op in graph.ops) and any(at.stop - at.start == 1 for at in last):
            raise NoFastPath
        recipe = Recipe(
            graph,
            tuple((name, tuple(start[name].shape)) for name in names),
            tuple(optimizers.items()),
            dtype,
            min(schedule.batch_size, max(counts)),
            schedule.proximal,
            any(job.correction for job in jobs),
        )
        executor = cls(graph, plan(recipe), place)
        numbers = executor.plan.program.sizes[Variable.SCRATCH] + max(
            executor.footprint(j, True) for j in jobs
        )
        if numbers * dtype.itemsize * min(executor.fewest, len(jobs)) > MOST_BYTES:
            raise NoFastPath
        return executor

    @property
    def fewest(self) -> int:
        return torch.get_num_threads()

    def footprint(self, job: Job, shared_start: bool) -> int:
        return 3 * self.plan.size + copied_numbers(job, self.graph, self.plan.program.dtype)

    def train(self, jobs: Sequence[Job]) -> Group:
        plan, dtype = self.plan, self.plan.program.dtype
        inputs = Inputs(jobs, self.graph, dtype)
        updates = torch.empty(len(jobs), plan.size, dtype=dtype)
        self._pack(jobs)
        variables = np.zeros((len(jobs), len(Variable)), np.int64)
        addresses: dict[Variable, ArrayLike] = {
            Variable.WEIGHTS: updates.data_ptr() + updates[0].nbytes * np.arange(len(jobs)),
            Variable.START: [self.rows[id(job.start)].data_ptr() for job in jobs],
            Variable.CORRECTION: [self.rows[id(job.correction or None)].data_ptr() for job in jobs],
            **inputs.addresses,
        }
        for variable, column in addresses.items():
            variables[:, variable] = column
        scratch = torch.zeros(min(self.fewest, len(jobs)), plan.program.sizes[Variable.SCRATCH], dtype=dtype)
        machine.train(plan.code, plan.step, variables, scratch)
        return _Finished(jobs, plan, updates, self.graph.counters)

    def _pack(self, jobs: Sequence[Job]) -> None:
        wanted = {id(own): own or {} for job in jobs for own in (job.start, job.correction or None)}
        for stale in self.rows.keys() - wanted.keys():
            del self.rows[stale]
        self.rows.update({at: self.plan.packed(own) for at, own in wanted.items() if at not in self.rows})


@dataclass(frozen=True)
class _Finished:
    """The `Group` of a `CompiledExecutor`."""

    jobs: Sequence[Job]
    plan: Plan
    updates: Tensor
    """[jobs, the plan's size]."""
    counters: Sequence[str]
    skipped = 0

    @property
    def new_values(self) -> Tensors:
        return {}

    def update(self, index: int, names: Iterable[str]) -> Tensors:
        job, found = self.jobs[index], self.plan.unpacked(self.updates[index])
        counted = dict.fromkeys(self.counters, job.steps)
        return {
            name: found[name]
            if name in found
            else torch.full_like(widen(job.start[name]), counted.get(name, 0))
            for name in names
        }

    def add_to(self, total: Tensors, only: Sequence[int] | None = None) -> None:
        shares, clients = shares_of(self.jobs, only, self.updates.device)
        for name, change in self.plan.unpacked(shares.to(self.updates.dtype) @ self.updates[clients]).items():
            if name in total:
                total[name] += change
        for name in self.counters:
            total[name] += sum(
                self.jobs[at].weight * self.jobs[at].steps for at in only or range(len(self.jobs))
            )
