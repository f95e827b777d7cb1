"""The plain executor: one client after another. It runs any model, and is the others' reference."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fl_unlearn.engine.executors.optimizers import (
    advance,
    gradient_corrector,
    in_training,
    local_optimizer,
    scale_rates,
    step_with_closure,
)
from fl_unlearn.engine.executors.trainer import RESTARTS, fit
from fl_unlearn.engine.hardware.generators import restored, seed
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.jobs import Announce, Group, Job
from fl_unlearn.engine.parts import new_values
from fl_unlearn.errors import listing
from fl_unlearn.events import Notice, ignore
from fl_unlearn.models.lightning import NeedsTrainer, without_trainer
from fl_unlearn.models.state import load_into, without_traces
from fl_unlearn.objectives.ascent import StoppingAscent
from fl_unlearn.objectives.descent import Objective, single_sample
from fl_unlearn.tensors import Tensors, Weights, accumulate, difference, entries_of

_UNSAVED = (
    "Training changes {}, which the model's state_dict lacks, so every client starts from the first value "
    "again. To keep a change, use a buffer or get_extra_state."
)


@dataclass(frozen=True)
class SingleJob:
    """A `Group` of one job."""

    jobs: Sequence[Job]
    change: Tensors
    new_values: Tensors
    skipped: int

    def update(self, index: int, names: Iterable[str]) -> Tensors:
        return {name: self.change[name] for name in names}

    def add_to(self, total: Tensors, only: Sequence[int] | None = None) -> None:
        accumulate(total, self.change, self.jobs[0].weight)


def run_loop(
    jobs: Sequence[Job], place: Placement, constants: Set[str] = frozenset(), announce: Announce = ignore
) -> Iterator[Group]:
    """Train jobs that share an objective. Their updates leave out the `constants`."""
    loaded: Weights = {}
    for job in jobs:
        network = job.objective.network
        # A frozen weight that the previous job has left in the network need not be loaded again.
        to_load = {name: t for name, t in job.start.items() if loaded.get(name) is not t}
        with trained_in_place(job, to_load, place, announce) as sizes:
            trained = entries_of(network)
            values = new_values(trained, job.start, constants)
            changing = {
                name: t for name, t in trained.items() if name not in constants and name not in values
            }
            change = difference(changing, job.start)
        if (boost := job.schedule.boost) != 1:
            weights = (name for name, _ in network.named_parameters(remove_duplicate=False))
            change |= {name: boost * change[name] for name in weights if name in change}
        frozen = (name for name, _ in network.named_parameters() if name in constants and name not in values)
        loaded = {name: job.start[name] for name in frozen} if constants else {}
        yield SingleJob([job], change, values, job.work - sum(sizes))


@contextmanager
def trained_in_place(
    job: Job,
    start: Weights,
    place: Placement,
    announce: Announce = ignore,
    stepped: Callable[[int], None] = lambda step: None,
) -> Iterator[list[int]]:
    """Within this, the objective's network is trained from `start`. Yields the sizes of the job's batches.

    If the user's code turns out to need a `Trainer`, the job starts again under one.
    """
    objective, sizes = job.objective, list[int]()

    def note(size: int) -> None:
        sizes.append(size)
        stepped(len(sizes))

    for needs_trainer in (False, True):
        with (
            local_context(job.key, place.device),
            without_traces(objective.network) as unsaved,
            _own_buffers_reset(objective),
        ):
            if needs_trainer:
                sizes.clear()
                load_into(objective.network, job.start)
                objective.train()
                fit(job, place, announce, note)
                objective.zero_grad()
            else:
                try:
                    for size in steps(job, start, place, announce):
                        note(size)
                except NeedsTrainer:
                    objective.zero_grad()
                    continue
            yield sizes
        if unsaved:
            announce(Notice(_UNSAVED.format(listing(unsaved, 4))))
        return


@contextmanager
def local_context(key: int, device: torch.device) -> Iterator[None]:
    """Key the generators that dropout and data sets draw from, and put the caller's state back afterwards."""
    with restored(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=r".*`self\.log\(\)`.*")  # there is no Trainer to log to
        seed(key, device)
        yield


@contextmanager
def _own_buffers_reset(objective: Objective) -> Iterator[None]:
    """Buffers outside the network, such as a loss's, would carry data between clients."""
    outside = (module for module in objective.children() if module is not objective.network)
    owners: list[nn.Module] = [objective, *(module for child in outside for module in child.modules())]
    kept = [(m, name, buffer.clone()) for m in owners for name, buffer in m.named_buffers(recurse=False)]
    try:
        yield
    finally:
        for module, name, buffer in kept:
            module._buffers[name] = buffer


def steps(job: Job, start: Weights, place: Placement, announce: Announce = ignore) -> Iterator[int]:
    """Train the objective's network in place from `start`, yielding each batch's size after its step.

    Raises `NeedsTrainer`, at any point.
    """
    objective, schedule = job.objective, job.schedule
    if objective.trainer_feature():
        raise NeedsTrainer
    load_into(objective.network, start, strict=len(start) == len(job.start))
    objective.train()
    optimizer, schedulers = local_optimizer(objective, schedule.epochs_done)
    for entry in schedulers if schedule.rounds.stop > 1 else ():
        if entry.get("interval") == "step":
            announce(Notice(RESTARTS.format(type(entry["scheduler"]).__name__)))
    scale_rates(optimizer, schedule.lr_factor)
    take_step, correct = (
        step_with_closure(optimizer, objective.network),
        gradient_corrector(job, place.device),
    )
    with without_trainer(objective), in_training(optimizer):
        objective.on_train_start()
        for step, (index, rows) in enumerate(job.batches(), start=1):
            x, y = place.take(job.samples.source, rows)
            batch = job.augmented(x, step - 1), y
            if index == 0 and step > 1:
                advance(schedulers, "epoch")
            if objective.on_train_batch_start(batch, index) == -1 and objective.has_trainer:
                raise NeedsTrainer  # to skip the rest of the epoch
            outputs: dict[str, Any] = {}
            with single_sample(objective.network, len(rows) == 1):
                take_step(partial(_closure, objective, place, optimizer, correct, batch, index, outputs))
            advance(schedulers, "step")
            objective.on_train_batch_end(outputs, batch, index)
            yield len(rows)
            if isinstance(objective, StoppingAscent) and objective.stopped:
                break
    objective.zero_grad()


@torch.enable_grad()
def _closure(
    objective: Objective,
    place: Placement,
    optimizer: Optimizer,
    correct: Callable[[Optimizer], None],
    batch: Any,
    index: int,
    outputs: dict[str, Any],
) -> Any:
    """The forward and backward pass. Optimisers such as L-BFGS call it several times in a step."""
    optimizer.zero_grad()
    with place.autocast():
        result = objective.training_step(batch, index)
    loss = result["loss"] if isinstance(result, Mapping) else result
    if loss is not None:
        loss.backward(create_graph=getattr(optimizer, "is_second_order", False))  # as timm marks Adahessian
        outputs.update(result if isinstance(result, Mapping) else {}, loss=loss.detach())
    objective.on_before_optimizer_step(optimizer)
    correct(optimizer)
    return loss
