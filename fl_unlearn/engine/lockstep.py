"""Independent trainings, advanced a round at a time, so that their clients can share the executors' groups.

Each training is a coroutine that pauses when it has jobs for the engine. They resume in a fixed order, so
every rank makes the same collectives.
"""

from collections.abc import Callable, Generator, Iterable, Sequence, Set
from contextlib import closing
from dataclasses import dataclass
from typing import TypeVar

from greenlet import getcurrent, greenlet

from fl_unlearn.engine.jobs import Group, Job
from fl_unlearn.tensors import Tensors

T = TypeVar("T")
Execute = Callable[[Sequence[Job], Set[str]], Generator[Group, None, None]]
"""Trains jobs whose updates leave out the named constants."""


@dataclass(frozen=True)
class Order:
    """This rank's jobs of one round, and what to do with each finished group."""

    jobs: Sequence[Job]
    constants: frozenset[str]
    use: Callable[[Group], None]


class _Task(greenlet):
    """One of the trainings of `together`."""


def submit(order: Order, execute: Execute) -> None:
    """Serve the order now or, in a task of `together`, when every task has one."""
    if isinstance(task := getcurrent(), _Task):
        assert task.parent is not None
        task.parent.switch(order)
    else:
        _serve([order], execute)


def together(tasks: Sequence[Callable[[], T]], execute: Execute) -> list[T]:
    """The tasks' results. If training fails, every task that waits for it gets the error."""
    running = [_Task(task) for task in tasks]
    try:
        found = [task.switch() for task in running]
        while waiting := [at for at, task in enumerate(running) if not task.dead]:
            failure = None
            try:
                _serve([found[at] for at in waiting], execute)
            except Exception as error:
                failure = error
            for at in waiting:
                found[at] = running[at].throw(failure) if failure else running[at].switch()
        return found
    finally:
        for task in running:
            task.throw()


def _serve(orders: Sequence[Order], execute: Execute) -> None:
    owners = {job: number for number, order in enumerate(orders) for job in order.jobs}
    for constants in dict.fromkeys(order.constants for order in orders):
        jobs = [job for order in orders if order.constants == constants for job in order.jobs]
        with closing(execute(jobs, constants)) as groups:
            for group in groups:
                places: dict[int, list[int]] = {}
                for index, job in enumerate(group.jobs):
                    places.setdefault(owners[job], []).append(index)
                for number, own in places.items():
                    orders[number].use(group if len(places) == 1 else _Part(group, own))
                del group  # or its weights would stay in memory while the next group trains


@dataclass(frozen=True)
class _Part:
    """One order's jobs in a batched `Group`, which skips no samples and has no new values."""

    whole: Group
    indices: list[int]
    skipped = 0

    @property
    def jobs(self) -> Sequence[Job]:
        return [self.whole.jobs[index] for index in self.indices]

    @property
    def new_values(self) -> Tensors:
        return {}

    def update(self, index: int, names: Iterable[str]) -> Tensors:
        return self.whole.update(self.indices[index], names)

    def add_to(self, total: Tensors, only: Sequence[int] | None = None) -> None:
        self.whole.add_to(total, self.indices if only is None else [self.indices[index] for index in only])
