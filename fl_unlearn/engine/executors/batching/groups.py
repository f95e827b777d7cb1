"""Splits jobs into groups that fit the device, and trains each group at once."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import torch

from fl_unlearn.engine.executors.batching.batchability import Unbatchable
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.jobs import Announce, Group, Job
from fl_unlearn.events import Notice

CPU_BYTES = 24 << 20
"""A group's working set on one CPU thread. Several get twice this. Far larger groups outgrow the cache."""
GPU_SHARE = 1 / 16
"""Of a GPU's total memory. Going by free memory would let other programs change the rounding."""
MIN_SHARED_START = 4
"""The fewest jobs for which a shared start is worth a group of their own."""
_SHORT_OF_MEMORY = Notice(
    "The device's memory is short, so fewer clients train at once. Rounding may differ."
)


class BatchedExecutor(Protocol):
    """Trains many clients at once, and gives the loop's result."""

    @property
    def description(self) -> str:
        """Completes the sentence "Executor: batched, …"."""

    @property
    def place(self) -> Placement: ...

    @property
    def fewest(self) -> int:
        """The size of the smallest group that keeps the device busy."""

    def footprint(self, job: Job, shared_start: bool) -> int:
        """The number of values that a client of this job's size keeps in memory."""

    def train(self, jobs: Sequence[Job]) -> Group:
        """Train jobs that come largest first. Raises `Unbatchable` if they turn out to need the loop."""


def partition(jobs: Sequence[Job], executor: BatchedExecutor) -> list[list[Job]]:
    """Set apart the jobs that save memory by sharing their start. Asynchronous ones have several starts."""
    by_start: dict[int, list[Job]] = {}
    for job in jobs:
        by_start.setdefault(id(job.start), []).append(job)
    parts, rest = [], []
    for alike in by_start.values():
        largest = max(alike, key=lambda job: len(job.samples))
        if len(alike) >= MIN_SHARED_START and executor.footprint(largest, True) < executor.footprint(
            largest, False
        ):
            parts.append(alike)
        else:
            rest += alike
    return [*parts, rest] if rest else parts


def run_batched(
    jobs: Sequence[Job],
    executor: BatchedExecutor,
    fallback: Callable[[Sequence[Job], str], Iterator[Group]],
    announce: Announce,
) -> Iterator[Group]:
    """Train the jobs group by group. A group that cannot be batched goes to `fallback`, with the reason."""
    shared_start = all(job.start is jobs[0].start for job in jobs)
    waiting = sorted(jobs, key=lambda job: -len(job.samples))
    device, at = executor.place.device, 0
    budget = _group_bytes(device) // 4  # in float32 values
    while at < len(waiting):
        footprint = executor.footprint(waiting[at], shared_start)
        size = _group_size(len(waiting) - at, max(budget // footprint, executor.fewest), device)
        group = waiting[at : at + size]
        try:
            done = iter([executor.train(group)])
        except Unbatchable as reason:
            done = fallback(group, str(reason))
        except torch.OutOfMemoryError:
            if size > executor.fewest:
                announce(_SHORT_OF_MEMORY)
                budget = size // 2 * footprint
                continue
            done = fallback(group, "the device's memory is short")
        yield from done
        del done  # or its weights would stay in memory while the next group trains
        at += size


def _group_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * GPU_SHARE)
    return CPU_BYTES * min(2, torch.get_num_threads())


def _group_size(waiting: int, most: int, device: torch.device) -> int:
    """The size of equal groups of at most `most`, rounded up so that each CPU thread gets as many clients."""
    groups = -(-waiting // most)
    size, threads = -(-waiting // groups), torch.get_num_threads() if device.type == "cpu" else 1
    return min(waiting, size + -size % threads if size >= threads else size)
