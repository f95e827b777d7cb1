"""What the engine is asked to run, and what an executor hands back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from fl_unlearn.data.augmentation import augmented
from fl_unlearn.data.samples import Batch, Rows, Samples
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.events import Notice
from fl_unlearn.keys import derive, shuffle
from fl_unlearn.objectives import Objective
from fl_unlearn.tasks import Task, predict
from fl_unlearn.tasks.task import COMPANIONS
from fl_unlearn.tensors import Tensors, Weights

FEWEST_SAMPLES = 8
"""Under BatchNorm, the statistics and gradients of a last batch below this can undo an epoch's training."""


def batch_slices(count: int, size: int, even: bool = False) -> list[slice]:
    """The batches of `count` samples. With `even`, the last two share their samples if the last is tiny."""
    starts, last = list(range(0, count, size)), count % size
    if even and count > size and 0 < last < min(FEWEST_SAMPLES, size / 2):
        starts[-1] = count - (size + last) // 2
    return [slice(*bounds) for bounds in pairwise([*starts, count])]


@dataclass(frozen=True)
class Schedule:
    """A client's local work in one round, apart from its objective."""

    epochs: int
    batch_size: int
    max_steps: int | None = None
    even: bool = False
    """See `batch_slices`. `Engine.fitted` sets it for a network with BatchNorm."""
    rounds: range = field(default=range(1), compare=False)
    """From this round to the end of training. A LightningModule's counters and schedulers follow it."""
    lr_factor: float = 1.0
    """What the optimiser's learning rates are multiplied by."""
    augment: tuple[str, ...] = ()
    """See `data.augmentation`."""
    proximal: float = 0.0
    """FedProx's μ: each gradient gains μ times the weight's distance from the start."""
    boost: float = 1.0
    """What an attacker multiplies its update of the trainable weights by."""

    @property
    def epochs_done(self) -> int:
        """The epochs of the earlier rounds."""
        return self.rounds.start * self.epochs


@dataclass(frozen=True, eq=False)
class Job:
    """One client trains from `start`. `key` fixes its batches and its dropout."""

    client: str
    samples: Samples
    start: Weights
    objective: Objective
    schedule: Schedule
    key: int
    weight: float
    """Its weight in a mean: under FedAvg, the number of its samples."""
    correction: Tensors = field(default_factory=dict)
    """What each step adds to the gradients of the weights that it names, as SCAFFOLD does."""

    @property
    def changes_gradients(self) -> bool:
        """Whether it has a proximal term or a correction."""
        return bool(self.schedule.proximal or self.correction)

    def augmented(self, x: Tensor, step: int) -> Tensor:
        """The inputs of a step, counted from 0, as the schedule has them cropped and flipped."""
        kinds = self.schedule.augment
        return augmented(x, kinds, derive(self.key, "augment", step)) if kinds else x

    def epoch(self, number: int) -> list[Rows]:
        """The rows of `samples.source` in each batch of an epoch."""
        rows = orders([self], number)[0]
        return [rows[at] for at in batch_slices(len(rows), self.schedule.batch_size, self.schedule.even)]

    def batches(self) -> Iterator[tuple[int, Rows]]:
        """Each step's index within its epoch, and its rows of `samples.source`."""
        steps = (step for epoch in range(self.schedule.epochs) for step in enumerate(self.epoch(epoch)))
        return islice(steps, self.schedule.max_steps)

    @property
    def steps(self) -> int:
        """The number of its optimiser steps."""
        steps = -(-len(self.samples) // self.schedule.batch_size) * self.schedule.epochs
        return steps if self.schedule.max_steps is None else min(steps, self.schedule.max_steps)

    @property
    def work(self) -> int:
        """The number of samples in all of its steps."""
        count, schedule = len(self.samples), self.schedule
        if schedule.max_steps is None:
            return count * schedule.epochs
        batches = batch_slices(count, schedule.batch_size, schedule.even)
        epochs, steps = divmod(schedule.max_steps, len(batches))
        return min(count * schedule.epochs, count * epochs + batches[steps].start)


def orders(jobs: Sequence[Job], epoch: int) -> Rows:
    """The shuffled rows [jobs, samples] of jobs of one size."""
    keys = np.array([[derive(job.key, epoch)] for job in jobs])
    positions = shuffle(keys, np.array([job.samples.keys for job in jobs]))
    return np.take_along_axis(np.array([job.samples.rows for job in jobs]), positions, axis=1)


class Group(Protocol):
    """Jobs that an executor has finished together. Valid until the executor is asked for the next group.

    An update is the client's final weights less its `start`, as `tensors.difference` gives it.
    A group that is asked for their sum before any of them may keep none, and would have to train again.
    """

    @property
    def jobs(self) -> Sequence[Job]: ...

    @property
    def skipped(self) -> int:
        """The samples of the jobs' schedules that were not processed, because an objective stopped early."""

    @property
    def new_values(self) -> Tensors:
        """See `parts.new_values`. Only a group of one job has any."""

    def update(self, index: int, names: Iterable[str]) -> Tensors:
        """One job's update of the named weights."""

    def add_to(self, total: Tensors, only: Sequence[int] | None = None) -> None:
        """Add Σ job.weight · update, over all jobs or `only` some, to a tensor for every changing weight."""


@dataclass
class LocalData:
    """A client's data as a statistic sees it. It counts the samples that are read."""

    client: str
    samples: Samples
    place: Placement
    task: Task
    batch_size: int | None = None
    read: int = 0
    even: bool = False
    """See `batch_slices`."""

    @property
    def device(self) -> torch.device:
        return self.place.device

    def __len__(self) -> int:
        return len(self.samples)

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """The samples in order, as (x, y) on the device."""
        size = size or self.batch_size or self._batch_size()
        for at in batch_slices(len(self), size, self.even):
            x, y = self.place.take(self.samples.source, self.samples.rows[at])
            self.read += len(y)
            yield x, y

    def outputs(self, network: nn.Module, size: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """The network's output for each batch, with the batch's labels."""
        return ((predict(network, x), y) for x, y in self.batches(size))

    def _batch_size(self) -> int:
        """A size that keeps activations small: a sequence has a row of logits for each of its tokens."""
        if self.samples.collated_by:
            x, y = self.samples.at(slice(16)).take()
            real = self.task.real_tokens(x, y)
            tokens = y[0].numel() if real is None else int(real.sum(1).max())
        else:
            tokens = self.samples.at(slice(1)).labels().numel()
        is_joint = self.task.form.is_joint and self.task.kind == "other"
        return max(COMPANIONS + 1 if is_joint else 1, 512 // max(tokens, 1))


Announce = Callable[[Notice], None]
"""Tells the user something, once."""

Summary = Callable[[Job, Tensors], Tensors]
"""What the server keeps of one client's update."""

Statistic = Callable[[nn.Module, LocalData], Tensors]
"""What a client computes from the network, which is in evaluation mode, and its data.

It runs without gradients unless it asks for them with `torch.enable_grad()`.
"""
