"""Each client's batches, where a program can read them. They are checked here, as kernels check nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fl_unlearn.data.batches import PADDING
from fl_unlearn.data.samples import Batch, Rows, TensorSource, is_stored
from fl_unlearn.engine.executors.batching.batchability import Unbatchable
from fl_unlearn.engine.executors.batching.tracing import Graph
from fl_unlearn.engine.executors.loop import local_context
from fl_unlearn.engine.jobs import Job, batch_slices, orders

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class ClientInputs:
    """What one client trains on."""

    x: Tensor
    rows: Rows
    """Of `x`, step after step."""
    labels: Rows
    """One for each of `rows`."""
    sizes: Rows
    """Of its batches, and then 0."""


def _is_as_stored(job: Job, graph: Graph) -> bool:
    return not job.schedule.augment and all(op.kind != "dropout" for op in graph.ops)


def _in_place(job: Job, graph: Graph) -> TensorSource | None:
    """The job's source, if a program can read its memory."""
    source = job.samples.source
    if not (isinstance(source, TensorSource) and _is_as_stored(job, graph)):
        return None
    return source if source.x.is_cpu and source.y.is_cpu and source.x.is_contiguous() else None


def shared_decoding(jobs: Sequence[Job], graph: Graph, dtype: torch.dtype) -> Tensor | None:
    """The scale and shift [2, features], if all the jobs read the bytes of one source."""
    source = _in_place(jobs[0], graph)
    if source is None or source.scale is None or (source.x.dtype, source.scale.dtype) != (torch.uint8, dtype):
        return None
    if any(job.samples.source is not source for job in jobs):
        return None
    parts = source.scale, torch.zeros(()) if source.shift is None else source.shift
    return torch.stack([part.to(dtype).expand(1, *graph.shape).flatten() for part in parts])


def copied_numbers(job: Job, graph: Graph, reads_bytes: bool) -> int:
    """How many numbers are copied or drawn for the job before it trains."""
    source = _in_place(job, graph)
    if source and (reads_bytes or source.scale is None):
        return 0
    masks = sum(math.prod(op.shape) for op in graph.ops if op.kind == "dropout")
    return job.work * (math.prod(graph.shape) + masks)


def client_inputs(
    jobs: Sequence[Job], graph: Graph, dtype: torch.dtype, reads_bytes: bool
) -> list[ClientInputs]:
    """The inputs of jobs that share a schedule. Raises `Unbatchable` if any differ from the traced sample."""
    found = []
    for count, run in groupby(jobs, key=lambda job: len(job.samples)):
        alike = list(run)
        schedule, steps = alike[0].schedule, alike[0].steps
        epoch = [at.stop - at.start for at in batch_slices(count, schedule.batch_size, schedule.even)]
        sizes = np.append(np.resize(epoch, steps), 0)
        visits = np.hstack([orders(alike, number) for number in range(-(-steps // len(epoch)))])
        for job, rows in zip(alike, visits[:, : sizes.sum()], strict=True):
            if copied_numbers(job, graph, reads_bytes):
                x, y = _copied(job, graph, dtype, rows, sizes[:-1])
                found.append(ClientInputs(x, np.arange(len(rows)), y.numpy(), sizes))
            else:
                source = _in_place(job, graph)
                assert source and rows.min() >= 0 and rows.max() < len(source.x)
                _require_form((source.x, source.y), graph, torch.uint8 if reads_bytes else dtype)
                found.append(ClientInputs(source.x, rows, source.y.numpy()[rows], sizes))
    labels = np.concatenate([own.labels for own in found])
    if ((labels != PADDING) & ((labels < 0) | (labels >= graph.ops[-1].shape[0]))).any():
        raise Unbatchable("a label is not one of the model's classes")
    return found


def _copied(job: Job, graph: Graph, dtype: torch.dtype, rows: Rows, sizes: Rows) -> Batch:
    """The job's batches end to end, each input followed by its dropout masks. All draws are the loop's."""
    source, dropouts = job.samples.source, [op for op in graph.ops if op.kind == "dropout"]
    if is_stored(source) and _is_as_stored(job, graph):
        x, y = _require_form(source.take(rows), graph, dtype)
        return x.cpu().contiguous(), y.cpu().contiguous()
    inputs, labels = [], []
    with local_context(job.key, _CPU):
        for step, batch in enumerate(np.split(rows, np.cumsum(sizes)[:-1])):
            x, y = _require_form(source.take(batch), graph, dtype)
            masks = [op(torch.ones(len(x), *op.shape, dtype=dtype)) for op in dropouts]
            inputs.append(
                torch.cat([part.reshape(len(x), -1) for part in (job.augmented(x.cpu(), step), *masks)], 1)
            )
            labels.append(y.cpu())
    return torch.cat(inputs), torch.cat(labels)


def _require_form(batch: Batch, graph: Graph, dtype: torch.dtype) -> Batch:
    x, y = batch
    if (x.shape[1:], x.dtype, y.shape, y.dtype) != (graph.shape, dtype, x.shape[:1], torch.int64):
        raise Unbatchable("the clients' samples differ in shape or type")
    return batch
