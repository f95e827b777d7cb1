"""A convolution of few channels and the 2×2 max pooling after it, as one matrix product.

Library kernels are slow on few channels. The four outputs under one pooling window read one patch, a pixel
wider than the kernel. So four shifted copies of each kernel meet each patch once, and the largest result
is kept. The batch is the last axis in memory, which makes cutting the patches a copy of long runs.
"""

from dataclasses import dataclass, field
from itertools import product

import torch
from torch import Tensor

from fl_unlearn.engine.executors.batching.stacks import StackedWeight
from fl_unlearn.engine.executors.batching.tracing import Op

NARROW = 8
"""The most input channels for which this beats a grouped convolution."""

_SHIFTS = list(product((0, 1), repeat=2))


def suits_narrow(weight: Tensor) -> bool:
    """Whether it is the weight of an odd, square convolution of few channels."""
    _, channels, height, width = weight.shape
    return height == width and height % 2 == 1 and channels <= NARROW


@dataclass
class NarrowConvolution:
    """A `Stage` that takes and gives rows, [clients, batch, channels, height, width]."""

    op: Op
    weight: StackedWeight
    bias: StackedWeight | None
    first: bool
    padded: torch.Size = field(init=False)
    patches: Tensor = field(init=False)  # [clients, patch, positions · batch]
    kernels: Tensor = field(init=False)  # [clients, 4 · filters, patch]
    windows: Tensor = field(init=False)  # [clients, 2, 2, filters · positions · batch]
    rows: Tensor = field(init=False)  # the maximum of each of a window's two rows

    def forward(self, x: Tensor) -> Tensor:
        clients, batch = x.shape[:2]
        weight = self.weight.values[:clients]
        filters, channels, side, _ = weight.shape[1:]
        kernels = x.new_zeros(clients, 4, filters, channels, side + 1, side + 1)
        for shift, (down, right) in enumerate(_SHIFTS):
            kernels[:, shift, :, :, down : down + side, right : right + side] = weight
        self.kernels = kernels.view(clients, 4 * filters, -1)

        planes = self._pad(x.permute(0, 2, 3, 4, 1))
        patches = planes.unfold(2, side + 1, 2).unfold(3, side + 1, 2).permute(0, 1, 5, 6, 2, 3, 4)
        self.padded = planes.shape
        self.patches = patches.clone(memory_format=torch.contiguous_format).view(
            clients, self.kernels.shape[2], -1
        )
        self.windows = torch.bmm(self.kernels, self.patches).view(clients, 2, 2, -1)
        self.rows = _max_of_pairs(self.windows, 2)
        largest = _max_of_pairs(self.rows, 1)
        output = largest.view(clients, filters, -1)
        if self.bias is not None:
            output += self.bias.values[:clients, :, None]
        return output.view(clients, *self.op.shape, batch).permute(0, 4, 1, 2, 3)

    def backward(self, grad: Tensor) -> Tensor:
        clients, (filters, channels, side, _) = len(grad), self.weight.values.shape[1:]
        flat = grad.permute(0, 2, 3, 4, 1).reshape(clients, filters, -1)
        rows = _route_to_max(flat.reshape(clients, -1), self.rows, 1)
        window_grad = _route_to_max(rows, self.windows, 2).view(clients, 4 * filters, -1)
        shifted = torch.bmm(window_grad, self.patches.mT).view(
            clients, 4, filters, channels, side + 1, side + 1
        )
        parts = [shifted[:, at, :, :, i : i + side, j : j + side] for at, (i, j) in enumerate(_SHIFTS)]
        self.weight.apply_gradient(parts[0] + parts[1] + parts[2] + parts[3])
        if self.bias is not None:
            self.bias.apply_gradient(flat.sum(2))
        if self.first:
            return grad
        return self._fold(torch.bmm(self.kernels.mT, window_grad, out=self.patches), (side + 1) // 2)

    def _pad(self, planes: Tensor) -> Tensor:
        (down, right), (clients, channels, height, width, batch) = self.op.args[1], planes.shape
        if not down and not right:
            return planes.contiguous()
        padded = planes.new_zeros(clients, channels, height + 2 * down, width + 2 * right, batch)
        padded[:, :, down : down + height, right : right + width] = planes
        return padded

    def _fold(self, patches: Tensor, blocks: int) -> Tensor:
        """Add the patches' gradients back where they were cut from, a 2×2 block of pixels at a time."""
        (down, right), (_, rows, columns) = self.op.args[1], self.op.shape
        clients, channels, height, width, batch = self.padded
        # Pixels are sorted by their place in a block, so that each sum is over long runs.
        sums = patches.new_zeros(clients, channels, 2, 2, (height + 1) // 2, (width + 1) // 2, batch)
        patches = patches.view(clients, channels, blocks, 2, blocks, 2, rows, columns, batch)
        for i, j in product(range(blocks), repeat=2):
            sums[..., i : i + rows, j : j + columns, :].add_(patches[:, :, i, :, j])
        planes = sums.permute(0, 1, 4, 2, 5, 3, 6).contiguous().flatten(4, 5).flatten(2, 3)
        return planes[:, :, down : height - down, right : width - right].permute(0, 4, 1, 2, 3)


def _max_of_pairs(pairs: Tensor, axis: int) -> Tensor:
    """The larger of each pair. The second is overwritten by 1 if it is strictly larger, or else by 0."""
    first, second = pairs.unbind(axis)
    larger = torch.maximum(first, second)
    second.gt_(first)
    return larger


def _route_to_max(grad: Tensor, pairs: Tensor, axis: int) -> Tensor:
    """The backward pass of `_max_of_pairs`, in place: the larger gets the gradient, and the other 0."""
    first, second = pairs.unbind(axis)
    torch.sub(grad, second.mul_(grad), out=first)
    return pairs
