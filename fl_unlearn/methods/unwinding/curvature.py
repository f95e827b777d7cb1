"""The Gauss–Newton matrix JᵀLJ of a client's summed loss. J is the Jacobian of the network's outputs, and L
is the Hessian of the loss in those outputs. Both operations need only forward and backward passes, so they
work with any layer.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fl_unlearn.engine.jobs import LocalData
from fl_unlearn.engine.operations import Operation
from fl_unlearn.errors import InputError
from fl_unlearn.methods.shared.vectors import flatten, gradients
from fl_unlearn.methods.unwinding.passes import OtherWeights, training_batches
from fl_unlearn.methods.unwinding.preconditioner import sketch
from fl_unlearn.tasks import Task, predict
from fl_unlearn.tasks.network import in_graph
from fl_unlearn.tensors import Tensors, accumulate, distinct, prefixed, widen

SKETCH_BATCH = 32
"""Each batch gives one random gradient, so smaller batches make a better sketch and a dearer one."""
_SECANT = 0.1
"""The most that an output is moved to find L by a finite difference."""


@dataclass(frozen=True)
class CurvatureProduct(Operation):
    """The matrix times `direction["vector"]`, as `vector`. J's product is a finite difference."""

    direction: Tensors
    batch_size: int
    """The size of training's batches."""
    first_order = True

    @torch.enable_grad()
    def __call__(self, network: nn.Module, data: LocalData) -> Tensors:
        weights, direction = distinct(network), self.direction["vector"]
        current = flatten(network, weights).detach()
        rounding = max(torch.finfo(weight.dtype).eps for weight in weights.values())
        step = 3 * rounding**0.5 * max(1.0, current.norm().item()) / direction.norm().item()
        here, shifted = (
            OtherWeights(network, data, w) for w in (current, current.add(direction, alpha=step))
        )
        product, unlinked = Tensors(), data.task.form.unlinked
        for x, y in training_batches(network, data, self.batch_size):
            # With gradients enabled in both passes, so that both take the same kernels.
            with shifted.in_use():
                shifted_output = unlinked(predict(network, x).detach())
            with here.in_use():
                output = predict(network, x)
                slope = (widen(shifted_output) - widen(unlinked(output.detach()))).div_(step)
                del shifted_output
                cotangent = _loss_hessian(data.task, output, y)(slope.nan_to_num_(0, 0, 0))
                accumulate(product, gradients(network, unlinked(output), cotangent.to(output.dtype)))
        return {"vector": flatten(network, product)}


@dataclass(frozen=True)
class CurvatureSketch(Operation):
    """Sums from which `Preconditioner` estimates the matrix, under `POSITION/` for each trainable weight.

    With `gradient_sizes`, also each weight's mean squared gradient in a batch of training, times the number
    of samples, as `squared_gradients`.
    """

    batch_size: int
    gradient_sizes: bool

    @torch.enable_grad()
    def __call__(self, network: nn.Module, data: LocalData) -> Tensors:
        sums: Tensors = {}
        for x, y in training_batches(network, data, self.batch_size, SKETCH_BATCH):
            output = predict(network, x)
            noise = _noise_like(_loss_hessian(data.task, output, y), output, data.task.counted(output, y))
            drawn = gradients(network, data.task.form.unlinked(output), noise)
            for position, gradient in enumerate(drawn.values()):
                accumulate(sums, prefixed(str(position), sketch(gradient)))
        if self.gradient_sizes:
            for x, y in training_batches(network, data, self.batch_size, self.batch_size):
                found = gradients(network, data.task.criterion(predict(network, x), y)).values()
                squares = torch.stack([gradient.square().mean() for gradient in found]).nan_to_num(0)
                # A smaller batch than training's has a noisier gradient.
                accumulate(sums, {"squared_gradients": squares}, len(y) * len(y) / self.batch_size)
        return sums


def _loss_hessian(task: Task, output: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """The function that multiplies by L, for the sum of a batch's losses. It takes probabilities' logits."""
    own = task.has_own_loss
    leaf = in_graph(output) if own else task.form.unlinked(widen(output.detach())).requires_grad_()
    # A loss is linear in log-probabilities. Their curvature is that of the normalisation.
    is_normalised = leaf.dim() > 1 and bool(leaf.detach().logsumexp(-1).abs().max() < 1e-4)

    def loss_at(logits: Tensor) -> Tensor:
        output = task.form.linked(logits.log_softmax(-1) if is_normalised else logits.clone())
        return task.criterion(output, y) * len(y)

    loss = task.criterion(output, y) * len(y) if own else loss_at(leaf)
    (slope,) = torch.autograd.grad(loss, leaf, create_graph=True, allow_unused=True)
    if slope is None:
        raise InputError("unwind needs a `loss` that the model computes from the `logits` that it returns.")
    if not slope.requires_grad or (loss.isnan() and output.isfinite().all()):  # no label counts
        return torch.zeros_like

    def product(v: Tensor) -> Tensor:
        try:  # an own loss's graph is the network's too
            return torch.autograd.grad(slope, leaf, v.to(slope), retain_graph=own, materialize_grads=True)[0]
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            if own:
                raise InputError(
                    "unwind cannot differentiate the model's loss twice. Pass `loss=`."
                ) from error
        # PyTorch has no second derivative of the CTC and the multi-class hinge loss.
        step = _SECANT / v.abs().max().clamp_min(1e-30)
        ahead, behind = (torch.autograd.grad(loss_at(leaf + s * v), leaf)[0] for s in (step, -step))
        return (ahead - behind) / (2 * step)

    return product


def _noise_like(hessian: Callable[[Tensor], Tensor], output: Tensor, counted: Tensor) -> Tensor:
    """Noise whose covariance has L's trace in every row, and is L where that is of rank one or isotropic."""
    draws = torch.randn(int(counted.sum()), dtype=output.dtype, device=output.device)
    signs = widen(torch.zeros_like(output).masked_scatter_(counted, draws.sign_()))
    del draws
    rows = (-1, output.shape[-1] if output.dim() > 1 else 1)
    product = hessian(signs).reshape(rows)
    length = (product * signs.reshape(rows)).sum(1, keepdim=True).clamp_min(0).sqrt()
    return (nn.functional.normalize(product, dim=1) * length).view(output.shape).to(output.dtype)
