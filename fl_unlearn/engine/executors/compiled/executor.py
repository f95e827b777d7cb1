"""Trains a graph of known operations under cross-entropy, with a client on each thread of a CPU."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer
from fl_unlearn.engine.executors.batching.tracing import Graph, NoFastPath
from fl_unlearn.engine.executors.compiled import machine
from fl_unlearn.engine.executors.compiled.inputs import Inputs, copied_numbers
from fl_unlearn.engine.executors.compiled.machine import Table, Variable
from fl_unlearn.engine.executors.compiled.plan import Plan, Recipe, plan
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.hardware.ranks import balance
from fl_unlearn.engine.jobs import Group, Job, batch_slices
from fl_unlearn.tensors import Tensors, widen

MOST_BYTES = 768 << 20
"""What a thread may take, for its client's inputs, weights and activations."""
MOST_PIXELS = 1 << 20
"""Of all convolutions' results for a batch. A plan has tables with an entry for each."""
LANES_PER_THREAD = 2


@dataclass(frozen=True)
class CompiledExecutor:
    """A `BatchedExecutor` whose threads each run a `Plan` for one client after another."""

    graph: Graph
    plan: Plan
    place: Placement
    rows: dict[int, Tensor] = field(default_factory=dict)
    """The latest group's starts and corrections, packed, by their ids. No correction is `None`."""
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
        if not machine.IS_ENABLED:
            raise NoFastPath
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
        # A lane has a sum and a row of weights, beside the packed start.
        beside = (2 * LANES_PER_THREAD + 1) * recipe.weights + max(
            copied_numbers(j, graph, dtype) for j in jobs
        )
        room = MOST_BYTES // dtype.itemsize - beside
        if recipe.pixels > MOST_PIXELS or recipe.activations > room:
            raise NoFastPath
        if (made := plan(recipe)).program.sizes[Variable.SCRATCH] > room:
            raise NoFastPath
        return cls(graph, made, place)

    @property
    def fewest(self) -> int:
        return torch.get_num_threads()

    def footprint(self, job: Job, shared_start: bool) -> int:
        rows = 2 if job.correction else 1
        return rows * self.plan.size + copied_numbers(job, self.graph, self.plan.program.dtype)

    def train(self, jobs: Sequence[Job]) -> Group:
        inputs = Inputs(jobs, self.graph, self.plan.program.dtype)
        self._pack(jobs)
        starts = [self.rows[id(job.start)] for job in jobs]
        corrections = [self.rows[id(job.correction or None)] for job in jobs]
        return _LazyGroup(jobs, self.plan, inputs, starts, corrections, self.graph.counters)

    def _pack(self, jobs: Sequence[Job]) -> None:
        wanted = {id(own): own or {} for job in jobs for own in (job.start, job.correction or None)}
        for stale in self.rows.keys() - wanted.keys():
            del self.rows[stale]
        self.rows.update({at: self.plan.packed(own) for at, own in wanted.items() if at not in self.rows})


@dataclass
class _LazyGroup:
    """A `Group` that trains when it is first asked, and keeps each client's update only if that asks for one.

    The clients are dealt to lanes, each with a sum. If no update is kept, a lane's clients also take turns
    in one row of weights, which stays in the cache.
    """

    jobs: Sequence[Job]
    plan: Plan
    inputs: Inputs
    starts: Sequence[Tensor]
    corrections: Sequence[Tensor]
    counters: Sequence[str]
    total: Tensor | None = None
    skipped = 0

    @property
    def new_values(self) -> Tensors:
        return {}

    def update(self, index: int, names: Iterable[str]) -> Tensors:
        job, names = self.jobs[index], list(names)
        found = self.plan.unpacked(self._updates[index], names)
        counted = dict.fromkeys(self.counters, job.steps)
        return {
            name: found[name]
            if name in found
            else torch.full_like(widen(job.start[name]), counted.get(name, 0))
            for name in names
        }

    def add_to(self, total: Tensors, only: Sequence[int] | None = None) -> None:
        if only is None:
            jobs, row = self.jobs, self._train(None) if self.total is None else self.total
        else:
            jobs = [self.jobs[index] for index in only]
            row = self._shares[list(only)] @ self._updates[list(only)]
        for name, change in self.plan.unpacked(row, total).items():
            total[name] += change
        for name in self.counters:
            total[name] += sum(job.weight * job.steps for job in jobs)

    @cached_property
    def _shares(self) -> Tensor:
        return torch.tensor([job.weight for job in self.jobs], dtype=self.plan.program.dtype)

    @cached_property
    def _updates(self) -> Tensor:
        self.total = self._train(updates := self._shares.new_empty(len(self.jobs), self.plan.size))
        return updates

    def _train(self, updates: Tensor | None) -> Tensor:
        """The weighted sum of the updates, as a row."""
        plan, count, threads = self.plan, len(self.jobs), torch.get_num_threads()
        lanes = balance([job.work for job in self.jobs], min(count, LANES_PER_THREAD * threads))
        totals = self._shares.new_zeros(len(lanes), plan.size)
        weights = torch.empty_like(totals) if updates is None else updates
        variables = np.zeros((count, len(Variable)), np.int64)
        for variable, column in self.inputs.addresses.items():
            variables[:, variable] = column
        variables[:, Variable.START] = [row.data_ptr() for row in self.starts]
        variables[:, Variable.CORRECTION] = [row.data_ptr() for row in self.corrections]
        variables[:, Variable.SHARE] = _addresses(self._shares)
        rows = _addresses(weights)
        for number, lane in enumerate(lanes):
            variables[lane, Variable.TOTAL] = totals[number].data_ptr()
            variables[lane, Variable.WEIGHTS] = rows[number if updates is None else lane]
        scratch = totals.new_zeros(min(threads, count), plan.program.sizes[Variable.SCRATCH])
        machine.train(plan.code, plan.step, [variables[lane] for lane in lanes], scratch)
        return totals.sum(0)


def _addresses(rows: Tensor) -> Table:
    return rows.data_ptr() + rows[0].nbytes * np.arange(len(rows))
