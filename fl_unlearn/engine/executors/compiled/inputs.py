"""Each client's batches, where a program can read them. They are checked here, as kernels check nothing."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from fl_unlearn.data.batches import PADDING
from fl_unlearn.data.samples import Batch, Rows, TensorSource, is_stored
from fl_unlearn.engine.executors.batching.batchability import Unbatchable
from fl_unlearn.engine.executors.batching.tracing import Graph
from fl_unlearn.engine.executors.compiled.machine import Variable
from fl_unlearn.engine.executors.loop import local_context
from fl_unlearn.engine.jobs import Job, batch_slices, orders

_CPU = torch.device("cpu")


class Inputs:
    """What jobs with one schedule train on. Raises `Unbatchable` if any differ from the traced sample."""

    def __init__(self, jobs: Sequence[Job], graph: Graph, dtype: torch.dtype):
        self.addresses: dict[Variable, list[int]] = defaultdict(list)
        """For each job. They are valid as long as this object."""
        self._held: list[object] = []
        decoding = cache(lambda source: _decoding(source, graph, dtype))
        for alike, visits, sizes in _visits(jobs):
            labels = np.empty_like(visits)
            for job, rows, own_labels in zip(alike, visits, labels, strict=True):
                if source := _in_place(job, graph, dtype):
                    x, y = _require_form(
                        (source.x, source.y), graph, torch.uint8 if _is_coded(source) else dtype
                    )
                else:
                    x, y = _copied(job, graph, dtype, rows, sizes)
                    rows[:] = np.arange(len(rows))
                y.numpy().take(rows, out=own_labels)  # it checks that there are such rows
                self._add(Variable.INPUTS, x)
                self._add(Variable.DECODING, decoding(source) if source and _is_coded(source) else None)
            assert visits.min() >= 0
            if ((labels != PADDING) & ((labels < 0) | (labels >= graph.ops[-1].shape[0]))).any():
                raise Unbatchable("a label is not one of the model's classes")
            self._add_rows(Variable.ROWS, visits)
            self._add_rows(Variable.LABELS, labels)
            self._add_rows(Variable.SIZES, np.tile(np.append(sizes, 0), (len(alike), 1)))

    def _add(self, variable: Variable, tensor: Tensor | None) -> None:
        self._held.append(tensor)
        self.addresses[variable].append(0 if tensor is None else tensor.data_ptr())

    def _add_rows(self, variable: Variable, table: Rows) -> None:
        self._held.append(table)
        self.addresses[variable] += range(
            table.ctypes.data, table.ctypes.data + table.nbytes, table[0].nbytes
        )


def copied_numbers(job: Job, graph: Graph, dtype: torch.dtype) -> int:
    """How many numbers are copied or drawn for the job before it trains."""
    if _in_place(job, graph, dtype):
        return 0
    return job.work * sum(map(math.prod, [graph.shape, *(op.shape for op in graph.dropouts)]))


def _visits(jobs: Sequence[Job]) -> Iterator[tuple[list[Job], Rows, Rows]]:
    """Each run of jobs of one size, the rows [jobs, samples] that they visit, and the batches' sizes."""
    for count, run in groupby(jobs, key=lambda job: len(job.samples)):
        alike = list(run)
        schedule, steps = alike[0].schedule, alike[0].steps
        epoch = [at.stop - at.start for at in batch_slices(count, schedule.batch_size, schedule.even)]
        sizes = np.resize(epoch, steps)
        visits = np.hstack([orders(alike, number) for number in range(-(-steps // len(epoch)))])
        yield alike, np.ascontiguousarray(visits[:, : sizes.sum()]), sizes


def _is_coded(source: TensorSource) -> bool:
    return source.scale is not None


def _in_place(job: Job, graph: Graph, dtype: torch.dtype) -> TensorSource | None:
    """The job's source, if a program can read its memory."""
    source = job.samples.source
    if not isinstance(source, TensorSource) or job.schedule.augment or graph.dropouts:
        return None
    if source.scale is not None and (source.x.dtype, source.scale.dtype) != (torch.uint8, dtype):
        return None
    return source if source.x.is_cpu and source.y.is_cpu and source.x.is_contiguous() else None


def _decoding(source: TensorSource, graph: Graph, dtype: torch.dtype) -> Tensor:
    """The scale and the shift, [2, features]."""
    parts = (torch.zeros(()) if part is None else part for part in (source.scale, source.shift))
    return torch.stack([part.to(dtype).expand(1, *graph.shape).flatten() for part in parts])


def _copied(job: Job, graph: Graph, dtype: torch.dtype, rows: Rows, sizes: Rows) -> Batch:
    """The job's batches end to end, each input followed by its dropout masks. All draws are the loop's."""
    source = job.samples.source
    if is_stored(source) and not (job.schedule.augment or graph.dropouts):
        x, y = _require_form(source.take(rows), graph, dtype)
        return x.cpu().contiguous(), y.cpu()
    inputs, labels = [], []
    with local_context(job.key, _CPU):
        for step, batch in enumerate(np.split(rows, np.cumsum(sizes)[:-1])):
            x, y = _require_form(source.take(batch), graph, dtype)
            masks = [op(torch.ones(len(x), *op.shape, dtype=dtype)) for op in graph.dropouts]
            parts = job.augmented(x.cpu(), step), *masks
            inputs.append(torch.cat([part.reshape(len(x), -1) for part in parts], 1))
            labels.append(y.cpu())
    return torch.cat(inputs), torch.cat(labels)


def _require_form(batch: Batch, graph: Graph, dtype: torch.dtype) -> Batch:
    x, y = batch
    if (x.shape, x.dtype, y.dtype) != ((*y.shape, *graph.shape), dtype, torch.int64) or y.dim() != 1:
        raise Unbatchable("the clients' samples differ in shape or type")
    return batch
