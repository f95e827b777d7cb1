"""The general batched executor: `vmap` over the objective's own `training_step`.

Short batches are never padded, which would spoil batch statistics. Clients whose batches differ step apart.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_unlearn.data.samples import Batch
from fl_unlearn.engine.executors.batching.batchability import Unbatchable, failing_as, max_gradient_norm
from fl_unlearn.engine.executors.batching.feed import BatchFeed, StackedBatch
from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer
from fl_unlearn.engine.executors.batching.stacks import FinishedGroup, StackedBuffer, StackedWeight, stacked
from fl_unlearn.engine.executors.side_by_side import DROPOUTS, ClientDropout, SideBySide
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.jobs import Group, Job
from fl_unlearn.engine.parts import running_statistics
from fl_unlearn.models.lightning import without_trainer
from fl_unlearn.objectives import Objective
from fl_unlearn.objectives.descent import single_sample
from fl_unlearn.tensors import Tensors


def _loss(objective: Objective, batch: Batch, index: int) -> Tensor:
    result = objective.training_step(batch, index)
    loss = result["loss"] if isinstance(result, Mapping) else result
    if not isinstance(loss, Tensor):
        raise Unbatchable("the loss skips some batches")
    return loss.reshape(())


@contextmanager
def _swapped(network: nn.Module, values: Tensors) -> Iterator[None]:
    """Put `values` in place of the network's tensors of those names, for the length of the block.

    `torch.func.functional_call` only calls `forward`, and fails to restore a layer that is used twice.
    """
    present = dict((*network.named_parameters(), *network.named_buffers()))
    new = {id(present[name]): value for name, value in values.items()}
    tables: list[Any] = [table for m in network.modules() for table in (m._parameters, m._buffers)]
    places = [(table, key, old) for table in tables for key, old in table.items() if id(old) in new]
    for table, key, old in places:
        table[key] = new[id(old)]
    try:
        yield
    finally:
        for table, key, old in places:
            table[key] = old


class _RefuseUnsafeCalls(TorchFunctionMode):
    """Refuses the calls that `vmap` would run without complaint, but with another result."""

    def __init__(self, allows_dropout: bool):
        super().__init__()
        self.allows_dropout = allows_dropout

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__self__", None) is Tensor.requires_grad:
            raise Unbatchable("a step reads requires_grad, which vmap hides")
        if func in DROPOUTS and self.allows_dropout:
            if func is functional.dropout and kwargs["training"] and not args[0].is_contiguous():
                raise Unbatchable("the model's dropout draws its masks in the order of an unusual layout")
            return args[0]  # any other draw is noticed
        special = kwargs.get("padding_idx") is not None or kwargs.get("scale_grad_by_freq")
        if func in (torch.embedding, functional.embedding_bag) or (func is functional.embedding and special):
            raise Unbatchable("vmap would train the model's embedding differently")
        return func(*args, **kwargs)


@dataclass(frozen=True)
class VmapExecutor:
    """A `BatchedExecutor` that calls the objective once for all clients, each with its own weights."""

    objective: Objective
    optimizers: Mapping[str, BatchedOptimizer]
    activations: int
    """The number of values that one sample's backward pass keeps."""
    place: Placement
    side_by_side: bool
    """Whether `SideBySide` applies. Under `engine.revision=1` it does not."""
    fewest = 1
    description = "with vmap over the objective's training_step, because no faster path fits it"

    @classmethod
    def from_trial(
        cls,
        objective: Objective,
        optimizers: Mapping[str, BatchedOptimizer],
        trial: Batch,
        place: Placement,
        side_by_side: bool,
    ) -> "VmapExecutor":
        """Check one step's gradients, and count its activations. Raises `Unbatchable`."""
        weights, activations = dict(objective.network.named_parameters()), []
        copies = 2 if side_by_side else 1
        own = {weight.data_ptr() for weight in weights.values()}

        def count(tensor: Tensor) -> Tensor:
            activations.append(0 if tensor.data_ptr() in own else tensor.numel())
            return tensor.detach()

        counting = torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor)
        with (
            torch.enable_grad(),
            counting,
            single_sample(objective.network, True),
            _RefuseUnsafeCalls(side_by_side),
        ):
            # One sample would hide the layout of a batch.
            x, y = (torch.cat([part] * copies) for part in trial)
            loss = _loss(objective, (x, y), 0)
        if not loss.requires_grad:
            raise Unbatchable("the loss skips some batches")
        names = [name for name, weight in weights.items() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, [weights[name] for name in names], allow_unused=True)
        used = {name: g for name, g in zip(names, gradients, strict=True) if g is not None}
        if any(gradient.is_sparse for gradient in used.values()):
            raise Unbatchable("the model has sparse gradients")
        if not used.keys() >= optimizers.keys():
            raise Unbatchable("a trial step leaves some weights without a gradient")
        if max_gradient_norm(objective) is not None and not optimizers.keys() >= used.keys():
            raise Unbatchable("the objective clips gradients that its optimiser does not use")
        return cls(objective, optimizers, sum(activations) // copies, place, side_by_side)

    def footprint(self, job: Job, shared_start: bool) -> int:
        weights = sum(
            job.start[name].numel() * (2 + optimizer.slots) for name, optimizer in self.optimizers.items()
        )
        return weights + min(job.schedule.batch_size, len(job.samples)) * min(self.activations, weights)

    @torch.no_grad()
    def train(self, jobs: Sequence[Job]) -> Group:
        network = self.objective.network
        stacks = {
            name: StackedWeight(jobs, name, optimizer, self.place.device)
            for name, optimizer in self.optimizers.items()
        }
        names = [name for name, _ in (*network.named_parameters(), *network.named_buffers())]
        values = {name: stacked(jobs, name, self.place.device) for name in names if name in jobs[0].start}
        running = running_statistics(network) & values.keys() if self.side_by_side else set()
        statistics = {name: StackedBuffer(values[name]) for name in sorted(running)}
        values |= {name: stack.values for name, stack in (stacks | statistics).items()}
        writable = [stack.values for stack in statistics.values()]
        rules = partial(SideBySide, dropout=ClientDropout(jobs, self.place.device), statistics=writable)
        for number, step in enumerate(BatchFeed(jobs, self.place)):
            parts = [self._gradients(values, step, rules, *run) for run in _runs(jobs, step, number)]
            gradients = parts[0] if len(parts) == 1 else [torch.cat(g) for g in zip(*parts, strict=True)]
            for stack, gradient in zip(stacks.values(), self._clipped(gradients), strict=True):
                stack.apply_gradient(gradient)
        changed = stacks | statistics
        for each in changed.values():
            each.finish()
        entries = network.state_dict(keep_vars=True)
        by_id = {id(entries[name]): stack for name, stack in changed.items()}
        with_ties = {name: by_id[id(entry)] for name, entry in entries.items() if id(entry) in by_id}
        return FinishedGroup(jobs, with_ties, self.place.device)

    def _gradients(
        self,
        values: Tensors,
        step: StackedBatch,
        rules: Callable[[slice], SideBySide],
        clients: slice,
        size: int,
        index: int,
    ) -> list[Tensor]:
        """Each trained weight's gradient, [clients, ...], for one of `_runs`."""
        leaves = {
            name: v[clients].detach().requires_grad_(name in self.optimizers) for name, v in values.items()
        }

        def loss(weights: Tensors, x: Tensor, y: Tensor) -> Tensor:
            with (
                _swapped(self.objective.network, weights),
                rules(clients) if self.side_by_side else nullcontext(),
            ):
                return _loss(self.objective, (x, y), index)

        refusal = Unbatchable("vmap cannot run the objective's training_step")
        with failing_as(refusal), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*(`self\.log\(\)`|performance drop).*")
            with (
                self.place.autocast(),
                without_trainer(self.objective),
                single_sample(self.objective.network, size == 1),
            ):
                losses = vmap(loss)(leaves, step.x[clients, :size], step.y[clients, :size])
            trained = [leaves[name] for name in self.optimizers]
            originals = [self.objective.network.get_parameter(name) for name in self.optimizers]
            found = torch.autograd.grad(losses.sum(), trained + originals, allow_unused=True)
        if any(gradient is not None for gradient in found[len(trained) :]):
            raise Unbatchable("a step uses references of its own to the weights")
        if any(gradient is None for gradient in found[: len(trained)]):
            raise Unbatchable("some steps leave weights without a gradient")
        return list(found[: len(trained)])

    def _clipped(self, gradients: list[Tensor]) -> list[Tensor]:
        """`clip_grad_norm_`, for each client apart."""
        if (clip := max_gradient_norm(self.objective)) is None:
            return gradients
        norms = torch.stack([g.reshape(len(g), -1).norm(dim=1) for g in gradients]).norm(dim=0)
        scale = (clip / (norms + 1e-6)).clamp_(max=1)
        return [g * scale.view(-1, *[1] * (g.dim() - 1)) for g in gradients]


def _runs(jobs: Sequence[Job], step: StackedBatch, number: int) -> Iterator[tuple[slice, int, int]]:
    """(clients, batch size, batch index) of each run of clients that agree in both, and need no padding."""
    per_epoch = (-(-len(job.samples) // job.schedule.batch_size) for job in jobs)
    at = 0
    for (size, index), run in groupby(zip(step.sizes, (number % n for n in per_epoch), strict=False)):
        count = len(list(run))
        yield slice(at, at + count), size, index
        at += count
