"""The fast executor, for a network that is a chain of linear layers, convolutions, pools and activations."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from fl_unlearn.data.samples import Batch
from fl_unlearn.engine.executors.batching.batchability import Unbatchable
from fl_unlearn.engine.executors.batching.feed import BatchFeed
from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer
from fl_unlearn.engine.executors.batching.stacks import FinishedGroup, StackedWeight, stacked
from fl_unlearn.engine.executors.batching.tracing import Graph, NoFastPath, Op
from fl_unlearn.engine.executors.fused.assembly import build_stages, simplified
from fl_unlearn.engine.executors.fused.linear import LowRank, StackedMatrix, suits_low_rank
from fl_unlearn.engine.executors.fused.losses import LossGradient, loss_gradient_of
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.jobs import Group, Job
from fl_unlearn.objectives import Objective
from fl_unlearn.tensors import widen


@dataclass(frozen=True)
class FusedExecutor:
    """A `BatchedExecutor` with hand-written passes. Each layer takes its step in the backward pass."""

    chain: Graph
    optimizers: Mapping[str, BatchedOptimizer]
    loss_gradient: LossGradient
    place: Placement
    fewest = 1

    @classmethod
    def of(
        cls,
        objective: Objective,
        graph: Graph,
        optimizers: Mapping[str, BatchedOptimizer],
        trial: Batch,
        place: Placement,
    ) -> "FusedExecutor":
        """`trial` is an output and its labels. Raises `NoFastPath` if the graph or the loss does not fit."""
        if not graph.is_chain or not optimizers.keys() >= set(graph.weights):
            raise NoFastPath
        return cls(
            simplified(graph, objective.network), optimizers, loss_gradient_of(objective, *trial), place
        )

    @property
    def description(self) -> str:
        if self.chain.convolves:
            return "with clients side by side, because the model is a chain of convolutions and linear layers"
        return "with fused linear layers, because the model is a chain of linear layers and activations"

    def footprint(self, job: Job, shared_start: bool) -> int:
        batch = min(job.schedule.batch_size, len(job.samples))
        values = batch * sum(_activations(op, job.start) for op in self.chain.ops)
        low_rank = self._low_rank(job, job.steps * batch) if shared_start else set()
        for name in self.chain.weights:
            weight = job.start[name]
            own = weight.numel() * (1 + self.optimizers[name].slots)
            values += job.steps * batch * sum(weight.shape) if name in low_rank else own
        return values

    @torch.no_grad()
    def train(self, jobs: Sequence[Job]) -> Group:
        feed = BatchFeed(jobs, self.place)
        weights = self._weights(jobs, sum(feed.widths))
        stages = build_stages(self.chain, weights)
        first = next(index for index, stage in enumerate(stages) if getattr(stage, "first", False))
        for step in feed:
            if step.x.shape[2:] != self.chain.shape:
                raise Unbatchable("the clients' samples differ in shape or type")
            values = step.x.bfloat16() if self.place.bf16 and step.x.dtype == torch.float32 else step.x
            with self.place.autocast() if self.place.bf16 else nullcontext():
                for stage in stages:
                    values = stage.forward(values)
                values = self.loss_gradient(widen(values), step).to(values.dtype)
                for stage in reversed(stages[first:]):
                    values = stage.backward(values)
        for weight in weights.values():
            weight.finish()
        return FinishedGroup(jobs, weights, self.place.device)

    def _low_rank(self, job: Job, samples: int) -> set[str]:
        matrices = () if job.changes_gradients else self.chain.matrices
        return {name for name in matrices if suits_low_rank(job.start[name], self.optimizers[name], samples)}

    def _weights(self, jobs: Sequence[Job], samples: int) -> dict[str, StackedWeight | LowRank]:
        shared_start = all(job.start is jobs[0].start for job in jobs)
        is_plain = shared_start and not any(job.changes_gradients for job in jobs)
        low_rank = self._low_rank(jobs[0], samples) if is_plain else set()
        weights: dict[str, StackedWeight | LowRank] = {}
        for name in self.chain.weights:
            optimizer, device = self.optimizers[name], self.place.device
            if name in low_rank:
                weights[name] = LowRank(stacked(jobs, name, device)[0], optimizer, len(jobs), samples)
            else:
                kind = StackedMatrix if name in self.chain.matrices else StackedWeight
                weights[name] = kind(jobs, name, optimizer, device)
        return weights


def _activations(op: Op, weights: Mapping[str, Tensor]) -> int:
    """The number of values that the operation keeps for one sample."""
    if op.kind != "pooled_conv":
        return 0 if op.kind == "reshape" else math.prod(op.shape)
    filters, channels, side, _ = weights[op.weight].shape
    patch = channels * (side + 1) ** 2
    pooling = (4 + 2 + 1) * filters  # a 2×2 window, the maxima of its two rows, and its own maximum
    return math.prod(op.shape[1:]) * (patch + pooling)
