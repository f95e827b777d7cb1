"""Two ways to train the linear layers of many clients, neither of which stores a gradient under SGD.

An input `x` is [clients, batch, in]. The loss's gradient at the output, `grad`, is [clients, batch, out].
Both classes have `forward(x)`, `input_gradient(grad)` and `step(grad)`, which are called in that order.
"""

import torch
from torch import Tensor

from fl_unlearn.engine.executors.batching.optimizers import BatchedOptimizer, Sgd
from fl_unlearn.engine.executors.batching.stacks import ALL, StackedWeight


class StackedMatrix(StackedWeight):
    """Every client has its own matrix. Its gradient and its SGD step are one `baddbmm_`.

    The matrices are kept as [clients, in, out], on which a CPU multiplies small batches faster.
    """

    is_transposed = True

    def forward(self, x: Tensor) -> Tensor:
        self.x = x
        return torch.bmm(x, self.values[: len(x)])

    def input_gradient(self, grad: Tensor) -> Tensor:
        return torch.bmm(grad, self.values[: len(grad)].mT)

    def step(self, grad: Tensor) -> None:
        sgd, weight = self.optimizer, self.values[: len(grad)]
        is_corrected = self.proximal or self.correction is not None
        if not isinstance(sgd, Sgd) or sgd.nesterov or is_corrected or grad.dtype != weight.dtype:
            self.apply_gradient(torch.bmm(self.x.mT, grad))
        elif not sgd.momentum:
            weight.baddbmm_(self.x.mT, grad, beta=1 - sgd.lr * sgd.weight_decay, alpha=-sgd.lr)
        else:
            velocity = self.state[0][: len(grad)].baddbmm_(self.x.mT, grad, beta=sgd.momentum)
            if sgd.weight_decay:
                velocity.add_(weight, alpha=sgd.weight_decay)
            weight.add_(velocity, alpha=-sgd.lr)

    def update_of(self, client: int) -> Tensor:
        return super().update_of(client).T.contiguous()

    def add_to(self, total: Tensor, shares: Tensor, clients: Tensor | slice = ALL) -> None:
        super().add_to(total.T, shares, clients)


def suits_low_rank(weight: Tensor, optimizer: BatchedOptimizer, samples: int) -> bool:
    """Whether a client's inputs and gradients take less memory than its matrix and optimiser state."""
    return isinstance(optimizer, Sgd) and samples * sum(weight.shape) <= weight.numel() * (
        1 + optimizer.slots
    )


class LowRank:
    """A `GroupWeight` that never builds a client's matrix, for clients with few samples and one start.

    Under SGD that matrix is a · start + Σᵢ cᵢ · gradᵢ xᵢᵀ, over the samples i that the client has seen.
    All clients' batches are multiplied by the shared start at once, and each client then adds its own sum.
    SGD is linear, with momentum and weight decay too, so it updates a and c as it would a weight.
    """

    def __init__(self, start: Tensor, optimizer: BatchedOptimizer, clients: int, samples: int):
        self.start, self.transposed, self.optimizer = start, start.T.contiguous(), optimizer
        outputs, inputs = start.shape
        self.inputs = start.new_empty(clients, samples, inputs)
        self.grads = start.new_empty(clients, samples, outputs)
        # Along the first axis: the coefficient, then its momentum if there is any.
        self.c = start.new_zeros(1 + optimizer.slots, clients, samples)
        self.a = torch.zeros(1 + optimizer.slots, clients, dtype=torch.float64)  # on the host, which reads it
        self.a[0] = 1
        self.seen = 0

    def forward(self, x: Tensor) -> Tensor:
        clients, now = len(x), slice(self.seen, self.seen + x.shape[1])
        self.inputs[:clients, now] = x
        if clients < len(self.inputs):
            self.inputs[clients:, now] = 0
            self.grads[clients:, now] = 0
        return self._with_own_sum(x.contiguous() @ self.transposed, x, self.inputs, self.grads)

    def input_gradient(self, grad: Tensor) -> Tensor:
        return self._with_own_sum(grad.contiguous() @ self.start, grad, self.grads, self.inputs)

    def step(self, grad: Tensor) -> None:
        clients, now = len(grad), slice(self.seen, self.seen + grad.shape[1])
        self.grads[:clients, now] = grad
        c, *state = self.c[:, :clients]
        in_this_batch = torch.zeros_like(c)
        in_this_batch[:, now] = 1
        self.optimizer.apply(c, in_this_batch, state, 0)
        if self.optimizer.weight_decay:
            a, *state = self.a[:, :clients]
            self.optimizer.apply(a, torch.zeros_like(a), state, 0)
        self.seen = now.stop

    def finish(self) -> None:
        self.decay = (self.a[0] - 1).to(self.start) if self.optimizer.weight_decay else None

    def update_of(self, client: int) -> Tensor:
        update = (self.grads[client] * self.c[0, client, :, None]).T @ self.inputs[client]
        return update if self.decay is None else update.addcmul_(self.start, self.decay[client])

    def add_to(self, total: Tensor, shares: Tensor, clients: Tensor | slice = ALL) -> None:
        shares = shares.to(total.dtype)
        weighted = self.grads[clients] * (self.c[0, clients] * shares[:, None])[:, :, None]
        total.addmm_(weighted.flatten(0, 1).T, self.inputs[clients].flatten(0, 1))
        if self.decay is not None:
            total.addcmul_(self.start, shares @ self.decay[clients])

    def _with_own_sum(self, product: Tensor, rows: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """a · product + Σᵢ cᵢ (rows · keysᵢ) valuesᵢ, for each client."""
        if not self.seen:
            return product
        past = (slice(len(rows)), slice(self.seen))
        similarity = torch.bmm(rows, keys[past].mT).mul_(self.c[0][past][:, None])  # [clients, batch, seen]
        return product.baddbmm_(similarity, values[past].to(product.dtype), beta=self.a[0, 0].item())
