"""The gradient of each client's own loss with respect to its outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fl_unlearn.data.batches import PADDING
from fl_unlearn.engine.executors.batching.batchability import Unbatchable, is_cross_entropy
from fl_unlearn.engine.executors.batching.feed import StackedBatch
from fl_unlearn.engine.executors.batching.tracing import NoFastPath, tensors_in
from fl_unlearn.objectives import Objective

LossGradient = Callable[[Tensor, StackedBatch], Tensor]
"""From outputs [clients, width, ...] to the loss's gradient at them, which is zero for padding."""


def loss_gradient_of(objective: Objective, output: Tensor, y: Tensor) -> LossGradient:
    """The loss's gradient, from a trial batch. Raises `NoFastPath` if the loss reads weights."""
    if is_cross_entropy(objective, output.dim(), y):
        return _cross_entropy
    with torch.enable_grad(), _ForbidWeights(list(objective.network.parameters())):
        loss = objective.loss(output.detach().requires_grad_().clone(), y)
    if not isinstance(loss, Tensor) or not loss.requires_grad:
        raise NoFastPath
    return partial(_client_by_client, objective)


def _cross_entropy(output: Tensor, step: StackedBatch) -> Tensor:
    """(softmax − one-hot) / the number of samples that count."""
    counted = step.y != PADDING
    if step.mask is not None:
        counted &= step.mask
    counted = counted[:, :, None]
    scale = counted.to(output.dtype).div_(counted.sum(1, keepdim=True).clamp_(min=1))
    return output.softmax(2).mul_(scale).scatter_add_(2, step.y[:, :, None] * counted, -scale)


@torch.enable_grad()
def _client_by_client(objective: Objective, output: Tensor, step: StackedBatch) -> Tensor:
    """Any other loss is called on each client's own batch, and differentiated by autograd."""
    output = output.detach().requires_grad_()
    batches = zip(output.unbind(), step.y, step.sizes, strict=True)
    losses = [objective.loss(rows[:size].clone(), y[:size]) for rows, y, size in batches]
    if not all(isinstance(loss, Tensor) and loss.requires_grad for loss in losses):
        raise Unbatchable("the loss skips some batches")
    grad, *others = torch.autograd.grad(losses, [output, *objective.network.parameters()], allow_unused=True)
    if any(gradient is not None for gradient in others):
        raise Unbatchable("the loss uses the weights for some batches only")
    return grad


class _ForbidWeights(TorchFunctionMode):
    """Raises `NoFastPath` at any call that is given one of the weights."""

    def __init__(self, weights: Sequence[Tensor]):
        super().__init__()
        self.forbidden = {id(weight) for weight in weights}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(id(tensor) in self.forbidden for tensor in tensors_in((args, kwargs))):
            raise NoFastPath
        return func(*args, **(kwargs or {}))
