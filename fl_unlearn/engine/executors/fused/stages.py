"""Forward and backward passes of a chain's operations, for a group of clients at once.

Activations have one of two layouts. As rows they are [clients, batch, ...]. As images, the clients lie side
by side along the channels: [batch, clients · channels, height, width], in `channels_last`.
"""

from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from fl_unlearn.engine.executors.batching.stacks import StackedWeight
from fl_unlearn.engine.executors.batching.tracing import Op
from fl_unlearn.engine.executors.fused.linear import LowRank, StackedMatrix

aten = torch.ops.aten


class Stage(Protocol):
    """One operation. `backward` returns the gradient at its input, and takes its weights' optimiser step."""

    def forward(self, x: Tensor) -> Tensor: ...

    def backward(self, grad: Tensor) -> Tensor: ...


@dataclass
class Linear:
    """A linear layer, on rows."""

    weight: StackedMatrix | LowRank
    bias: StackedWeight | None
    first: bool
    """It is the first layer with weights, so its input needs no gradient."""

    def forward(self, x: Tensor) -> Tensor:
        output = self.weight.forward(x)
        return output if self.bias is None else output.add_(self.bias.values[: len(x), None])

    def backward(self, grad: Tensor) -> Tensor:
        input_grad = grad if self.first else self.weight.input_gradient(grad)
        self.weight.step(grad)
        if self.bias is not None:
            self.bias.apply_gradient(grad.sum(1))
        return input_grad


@dataclass
class Convolution:
    """One grouped convolution on images, with a group for each client."""

    op: Op
    weight: StackedWeight
    bias: StackedWeight | None
    first: bool
    x: Tensor = field(init=False)
    kernel: Tensor = field(init=False)

    def forward(self, x: Tensor) -> Tensor:
        stride, padding, dilation, groups = self.op.args
        clients = x.shape[1] // (self.weight.values.shape[2] * groups)
        kernel = self.weight.values[:clients].flatten(0, 1)
        self.x, self.kernel = x, kernel.to(x.dtype, memory_format=torch.channels_last)
        bias = None if self.bias is None else self.bias.values[:clients].flatten().to(x.dtype)
        return torch.conv2d(x, self.kernel, bias, stride, padding, dilation, clients * groups)

    def backward(self, grad: Tensor) -> Tensor:
        *geometry, groups = self.op.args
        clients = len(self.kernel) // self.op.shape[0]
        wanted = [not self.first, True, self.bias is not None]
        input_grad, kernel, bias = aten.convolution_backward(
            grad, self.x, self.kernel, [len(self.kernel)], *geometry, False, [0, 0], clients * groups, wanted
        )
        self.weight.apply_gradient(kernel.unflatten(0, (clients, -1)))
        if self.bias is not None:
            self.bias.apply_gradient(bias.view(clients, -1))
        return input_grad


@dataclass
class Relu:
    """A ReLU, in either layout."""

    in_place: bool
    output: Tensor = field(init=False)

    def forward(self, x: Tensor) -> Tensor:
        self.output = x.relu_() if self.in_place else x.relu()
        return self.output

    def backward(self, grad: Tensor) -> Tensor:
        if grad.stride() != self.output.stride():  # the kernel is far slower on mixed layouts
            grad = torch.empty_like(self.output, dtype=grad.dtype).copy_(grad)
        return aten.threshold_backward(grad, self.output, 0)


@dataclass
class Autograd:
    """An operation that has no weights and never mixes clients, such as pooling. Autograd runs it."""

    op: Op
    x: Tensor = field(init=False)
    output: Tensor = field(init=False)

    @torch.enable_grad()
    def forward(self, x: Tensor) -> Tensor:
        self.x = x.detach().requires_grad_()
        if self.op.kind == "softmax":
            self.output = self.op(self.x.flatten(0, 1)).view_as(x)
        else:
            self.output = self.op(self.x)
        self.output = self.output.to(x.dtype)  # autocast widens some operations
        return self.output.detach()

    def backward(self, grad: Tensor) -> Tensor:
        return torch.autograd.grad(self.output, self.x, grad)[0]


@dataclass
class Reshape:
    """A change of each sample's shape, on rows."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(*x.shape[:2], *self.after)

    def backward(self, grad: Tensor) -> Tensor:
        return grad.reshape(*grad.shape[:2], *self.before)


@dataclass
class Relayout:
    """From rows to images or back."""

    channels: int
    to_images: bool

    def forward(self, x: Tensor) -> Tensor:
        return self._images(x) if self.to_images else self._rows(x)

    def backward(self, grad: Tensor) -> Tensor:
        return self._rows(grad) if self.to_images else self._images(grad)

    def _images(self, rows: Tensor) -> Tensor:
        return rows.permute(1, 3, 4, 0, 2).contiguous().flatten(3).permute(0, 3, 1, 2)

    def _rows(self, images: Tensor) -> Tensor:
        return images.unflatten(1, (-1, self.channels)).transpose(0, 1).contiguous()
