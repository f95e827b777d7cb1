"""Trainings that the audit runs for itself, under other seeds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fl_unlearn.audit.case import AuditCase
from fl_unlearn.federation.stopwatch import Stopwatch
from fl_unlearn.federation.training import Training
from fl_unlearn.tensors import Weights, size_in_bytes
from fl_unlearn.training.modes import train_in_mode

T = TypeVar("T")

MOST_TOGETHER = 8
ROUND_WORK = {"cpu": 10**9, "cuda": 10**11}
"""The weights times the samples of a shared round. A larger one keeps the device busy by itself."""
HISTORY_BYTES = 1 << 28
"""For all the trainings that run together, if each keeps a model for every round and two for every client."""


def retrain_again(case: AuditCase, number: int) -> Weights:
    """Retrain from the same initial weights, with other cohorts, batches and dropout."""
    phase = replace(case.phase.part(f"retraining-{number}"), evaluate_every=0, stopwatch=Stopwatch())
    training = reseeded(case.training, "retraining", number)
    validation = case.runtime.validation(case.state.forgotten | case.request)
    return train_in_mode(case.remaining, case.state.initial, training, phase, validation).weights


def reseeded(training: Training, *parts: int | str) -> Training:
    """The same training under another seed, keeping no history."""
    return training.throughout(lambda own: replace(own, seed=own.key("audit", *parts), keeps=frozenset()))


def in_batches(
    case: AuditCase, train: Callable[[int], T], numbers: Sequence[int], done: int = 0
) -> Iterator[T]:
    """`train(number)` for each of `numbers[done:]`. Small ones run together, in fixed batches."""
    width = _width(case) if numbers else 1
    for first in range(done - done % width, len(numbers), width):
        tasks = [partial(train, number) for number in numbers[first : first + width]]
        yield from case.runtime.engine.together(tasks)[max(0, done - first) :]


def _width(case: AuditCase) -> int:
    engine, clients, rounds = case.runtime.engine, case.remaining, max(1, len(case.training.rounds))
    weights = sum(weight.numel() for weight in engine.network.parameters())
    work = weights * case.training.work(len(clients), clients.samples) / rounds
    history = size_in_bytes(engine.changing(case.state.weights)) * (rounds + 2 * len(clients))
    room = ROUND_WORK.get(engine.ranks.device.type, 0) / max(1, work), HISTORY_BYTES / max(1, history)
    return max(1, int(min(MOST_TOGETHER, *room)))
