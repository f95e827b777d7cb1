"""Chooses the jobs' executor by the structure of the model and the objective, never by names or timings."""

from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import chain
from statistics import fmean

import torch
from torch import nn

from fl_unlearn.data.samples import Batch, is_stored
from fl_unlearn.engine.executors.batching.batchability import (
    Unbatchable,
    failing_as,
    has_plain_loss,
    has_plain_step,
    is_cross_entropy,
    require_batchable,
    without_side_effects,
)
from fl_unlearn.engine.executors.batching.groups import BatchedExecutor, partition, run_batched
from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer, batched_optimizers
from fl_unlearn.engine.executors.batching.recall import traced_once
from fl_unlearn.engine.executors.batching.tracing import Graph, NoFastPath, trace
from fl_unlearn.engine.executors.fused.executor import FusedExecutor
from fl_unlearn.engine.executors.loop import local_context, run_loop
from fl_unlearn.engine.executors.vmap import VmapExecutor
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.jobs import Announce, Group, Job, batch_slices
from fl_unlearn.events import ExecutorChosen
from fl_unlearn.models.lightning import without_trainer
from fl_unlearn.models.normalisation import has_batch_norm, has_unusual_statistics
from fl_unlearn.objectives import Objective
from fl_unlearn.settings.engine import EngineSettings
from fl_unlearn.tensors import Weights, has_same_form

VMAP_CLIENTS = 4
"""The fewest clients for which `vmap` is faster than the loop."""
SMALL_CPU_WEIGHTS = 250_000
"""The largest model for which it is faster on a CPU, where it saves only Python's overhead."""
CONVOLVING_CPU_WEIGHTS = 1_000_000
"""The same for a model with 2-D convolutions, which run faster side by side."""
WEIGHTS_PER_SAMPLE, CONVOLVING_WEIGHTS_PER_SAMPLE = 10_000, 50_000
"""Compiled kernels pay on a larger model if a client trains on a sample for every so many of its weights."""
_SLOW_UNDER_VMAP = (nn.RNNBase, nn.MultiheadAttention)


def execute(
    jobs: Sequence[Job], constants: Set[str], settings: EngineSettings, place: Placement, announce: Announce
) -> Iterator[Group]:
    """Train jobs that share an objective and a schedule, and announce which executor does it and why."""

    def loop(jobs: Sequence[Job], reason: str) -> Iterator[Group]:
        announce(ExecutorChosen(f"Executor: loop, because {reason}.", "loop"))
        return run_loop(jobs, place, constants, announce)

    try:
        executor = choose_executor(jobs, constants, settings, place)
    except Unbatchable as reason:
        return loop(jobs, str(reason))
    announce(ExecutorChosen(f"Executor: batched, {executor.description}.", "batched"))
    return chain.from_iterable(
        run_batched(part, executor, loop, announce) for part in partition(jobs, executor)
    )


def choose_executor(
    jobs: Sequence[Job], constants: Set[str], settings: EngineSettings, place: Placement
) -> BatchedExecutor:
    """The fastest executor that gives the loop's result. Raises `Unbatchable` if the loop must run."""
    if settings.executor == "loop":
        raise Unbatchable("engine.executor asks for it")
    job, objective, device = jobs[0], jobs[0].objective, place.device
    if job.samples.collated_by:
        raise Unbatchable("the batches are dicts or come from `collate`, and may differ in shape")
    if job.schedule.boost != 1:
        raise Unbatchable("an attacker scales its update")
    side_by_side = settings.revision > 1
    if has_batch_norm(objective.network) and not side_by_side:
        raise Unbatchable("the model has BatchNorm")
    if has_unusual_statistics(objective.network):
        raise Unbatchable("a layer has its own way of keeping running statistics")
    require_batchable(objective)
    if not all(
        _is_plain(start, objective.network) for start in {id(j.start): j.start for j in jobs}.values()
    ):
        raise Unbatchable("the model has state that is not a tensor of a fixed shape")
    optimizers = batched_optimizers(objective, job.schedule.lr_factor)
    if optimizers.keys() & constants:
        raise Unbatchable("the objective unfreezes weights")
    objective.train()
    objective.on_train_start()
    is_traceable = has_plain_step(objective)
    if is_traceable and settings.revision > 2 and device.type == "cpu" and not place.bf16:
        with suppress(NoFastPath):
            return _compiled_executor(jobs, optimizers, place)
    with _trial(job, place) as trial:
        if is_traceable:
            with suppress(NoFastPath), _harmless(objective, device):
                graph, output = trace(objective.network, trial[0], lambda: _batch_sizes(jobs))
                return FusedExecutor.of(objective, graph, optimizers, (output, trial[1]), place)
        if settings.executor == "auto" and not _vmap_pays(objective.network, len(jobs), device, side_by_side):
            raise Unbatchable("no fast path fits this model and objective, and vmap would not pay")
        with without_side_effects(objective, device), failing_as(Unbatchable("a trial step failed")):
            return VmapExecutor.from_trial(objective, optimizers, trial, place, side_by_side)


@contextmanager
def _trial(job: Job, place: Placement) -> Iterator[Batch]:
    """A batch of one, and the context in which the objective may be tried on it."""
    with local_context(job.key, place.device), without_trainer(job.objective):
        yield place.take(job.samples.source, job.samples.rows[:1])


@contextmanager
def _harmless(objective: Objective, device: torch.device) -> Iterator[None]:
    """For tracing. It may fail where real batches would not. If the fault is real, the loop raises it."""
    with without_side_effects(objective, device), failing_as(NoFastPath()):
        yield


def _compiled_executor(
    jobs: Sequence[Job], optimizers: Mapping[str, BatchedOptimizer], place: Placement
) -> BatchedExecutor:
    """Raises `NoFastPath`."""
    job, objective, sizes = jobs[0], jobs[0].objective, partial(_batch_sizes, jobs)
    if not has_plain_loss(objective):
        raise NoFastPath

    def traced() -> Graph:
        with _trial(job, place) as (x, _), _harmless(objective, place.device):
            return trace(objective.network, x, sizes)[0]

    with nullcontext() if is_stored(job.samples.source) else local_context(job.key, place.device):
        x, y = job.samples.at(slice(1)).take()
    graph = traced_once(objective, x, sizes, traced)
    if not (is_cross_entropy(objective, 1 + len(graph.ops[-1].shape), y) and _compiling_pays(graph, jobs)):
        raise NoFastPath
    from fl_unlearn.engine.executors.compiled.executor import CompiledExecutor  # Numba is slow to import

    with failing_as(NoFastPath()):
        return CompiledExecutor.of(jobs, graph, optimizers, place)


def _batch_sizes(jobs: Sequence[Job]) -> set[int]:
    schedule, counts = jobs[0].schedule, {len(job.samples) for job in jobs}
    batches = (at for count in counts for at in batch_slices(count, schedule.batch_size, schedule.even))
    return {at.stop - at.start for at in batches}


def _compiling_pays(graph: Graph, jobs: Sequence[Job]) -> bool:
    size = sum(weight.numel() for weight in jobs[0].objective.network.parameters())
    worth = CONVOLVING_WEIGHTS_PER_SAMPLE if graph.convolves else WEIGHTS_PER_SAMPLE
    fills_threads = 2 * len(jobs) > torch.get_num_threads()
    return size <= SMALL_CPU_WEIGHTS or (fills_threads and size <= worth * fmean(job.work for job in jobs))


def _is_plain(start: Weights, network: nn.Module) -> bool:
    """Whether the start's tensors can stand in for the network's own, which batched executors never load."""
    own = dict(
        (*network.named_parameters(remove_duplicate=False), *network.named_buffers(remove_duplicate=False))
    )
    return all(has_same_form(tensor, own.get(name)) for name, tensor in start.items())


def _vmap_pays(network: nn.Module, clients: int, device: torch.device, side_by_side: bool) -> bool:
    if clients < VMAP_CLIENTS or any(isinstance(module, _SLOW_UNDER_VMAP) for module in network.modules()):
        return False
    weights = list(network.parameters())
    size, axes = sum(weight.numel() for weight in weights), max(weight.dim() for weight in weights)
    if device.type == "cuda":
        return True
    return (
        size <= SMALL_CPU_WEIGHTS
        if axes <= 2
        else side_by_side and axes == 4 and size <= CONVOLVING_CPU_WEIGHTS
    )
