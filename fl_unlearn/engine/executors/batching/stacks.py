"""One weight of many clients, stacked along a first axis while they train."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer
from fl_unlearn.engine.jobs import Job
from fl_unlearn.tensors import Tensors, sent, widen

ALL = slice(None)


class GroupWeight(Protocol):
    """One weight of all the clients of a group."""

    def finish(self) -> None:
        """End the training. Only the updates can be read afterwards."""

    def update_of(self, client: int) -> Tensor:
        """The update of the client at this place in the group."""

    def add_to(self, total: Tensor, shares: Tensor, clients: Tensor | slice = ALL) -> None:
        """Add Σ share · update to `total`, with a share for each of these `clients`."""


def stacked(jobs: Sequence[Job], name: str, device: torch.device, transposed: bool = False) -> Tensor:
    """A weight's starting values, [jobs, ...]. If the jobs share one, this is a view: never change it."""
    distinct = {id(job.start[name]): job.start[name] for job in jobs}
    starts = {
        at: start.detach().T.contiguous() if transposed else start.detach() for at, start in distinct.items()
    }
    if len(starts) == 1:
        (shared,) = starts.values()
        return shared.to(device).expand(len(jobs), *shared.shape)
    return torch.stack([starts[id(job.start[name])] for job in jobs]).to(device)


class StackedBuffer:
    """A `GroupWeight` as `values` [clients, ...], which training changes in place."""

    def __init__(self, start: Tensor):
        self.start, self.values = start, start.clone(memory_format=torch.contiguous_format)

    def finish(self) -> None:
        self.values = widen(self.values.sub_(self.start))

    def update_of(self, client: int) -> Tensor:
        return self.values[client].clone(memory_format=torch.contiguous_format)

    def add_to(self, total: Tensor, shares: Tensor, clients: Tensor | slice = ALL) -> None:
        total += (shares.to(total.dtype) @ self.values[clients].view(len(shares), -1)).view_as(total)


class StackedWeight(StackedBuffer):
    """A trained weight, with its optimiser's state.

    Clients that finish early come last, so a step moves only the first ones.
    """

    is_transposed = False

    def __init__(self, jobs: Sequence[Job], name: str, optimizer: BatchedOptimizer, device: torch.device):
        super().__init__(stacked(jobs, name, device, self.is_transposed))
        self.optimizer, self.proximal, self.correction = optimizer, jobs[0].schedule.proximal, None
        if sent := [job.correction[name] for job in jobs if name in job.correction]:
            zero = torch.zeros_like(sent[0])
            correction = torch.stack([job.correction.get(name, zero) for job in jobs]).to(device)
            self.correction = correction.mT if self.is_transposed else correction
        self.state = [torch.zeros_like(self.values) for _ in range(optimizer.slots)]
        self.steps = 0

    def apply_gradient(self, gradient: Tensor) -> None:
        """One optimiser step of the clients that have a row in `gradient`."""
        clients = len(gradient)
        self.steps += 1
        state = [slot[:clients] for slot in self.state]
        values, gradient = self.values[:clients], gradient.to(self.values.dtype)
        if self.proximal:
            gradient = gradient.add(values - self.start[:clients], alpha=self.proximal)
        if self.correction is not None:
            gradient = gradient + self.correction[:clients].to(gradient.dtype)
        self.optimizer.apply(values, gradient, state, self.steps)


@dataclass(frozen=True)
class FinishedGroup:
    """The `Group` of a batched executor. Whatever is not among `weights` has an update of zero."""

    jobs: Sequence[Job]
    weights: Mapping[str, GroupWeight]
    device: torch.device
    skipped = 0

    @property
    def new_values(self) -> Tensors:
        return {}

    def update(self, index: int, names: Iterable[str]) -> Tensors:
        start = self.jobs[index].start
        return {
            name: self.weights[name].update_of(index).view(start[name].shape)
            if name in self.weights
            else torch.zeros_like(widen(start[name]), device=self.device)
            for name in names
        }

    def add_to(self, total: Tensors, only: Sequence[int] | None = None) -> None:
        clients = ALL if only is None else sent(torch.tensor(only), self.device)
        shares = sent(torch.tensor([job.weight for job in self.jobs], dtype=torch.float64), self.device)[
            clients
        ]
        for name, weight in self.weights.items():
            weight.add_to(total[name], shares, clients)
