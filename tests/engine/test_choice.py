"""What a fast path does not understand goes elsewhere, with the loop's result and a reason."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from fl_unlearn.data.samples import Samples
from fl_unlearn.objectives import Descent
from tests.engine.cases import IMAGE, SGD, assert_like_loop, make_engine, make_jobs, mlp, run


def around(layer):
    return lambda: nn.Sequential(nn.Linear(40, 8), layer(), nn.Linear(8, 3))


def hooked():
    network = mlp()
    network[0].register_forward_hook(lambda module, inputs, output: output * 2)
    return network


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def forward(self, x):
        self.sizes.append(len(x))
        return x


class Dicing(nn.Module):
    def forward(self, x):
        return x * (random.random() < 2)


class Averaging(nn.BatchNorm1d):
    def forward(self, x):
        if self.training:
            self.running_mean = (self.running_mean + x.detach().mean(0)) / 2
        return x - self.running_mean


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class Reversing(nn.Module):
    def forward(self, x):
        return Reversal.apply(x)


class Clipping(Descent):
    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_value_(self.parameters(), 0.01)


class Scheduled(Descent):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class Skipping(Descent):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)


class Filtering(Descent):
    def loss(self, output, y):
        return super().loss(output, y) + sum(w.square().sum() for w in self.parameters() if w.requires_grad)


class Referring(Descent):
    def __init__(self, network, optimizer):
        super().__init__(network, optimizer)
        self.decayed = [network[0].weight]

    def loss(self, output, y):
        return super().loss(output, y) + self.decayed[0].square().sum()


class Seldom(nn.Linear):
    def forward(self, x):
        return super().forward(x) if len(x) == 4 else x


class Padded(nn.Embedding):
    def forward(self, x):
        return super().forward((x[:, :3] > 0).long()).mean(1)


def embedding():
    return nn.Sequential(Padded(2, 8, padding_idx=0), nn.Linear(8, 3))


class OwnSgd(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"make": around(partial(nn.BatchNorm1d, 8, momentum=None))}, "vmap cannot run"),
        ({"make": around(partial(Averaging, 8))}, "a layer has its own way of keeping running statistics"),
        ({"make": around(partial(nn.AlphaDropout, 0.2))}, "a step draws random numbers"),
        ({"make": around(Dicing)}, "a step draws random numbers"),
        ({"make": around(Counting)}, "a step changes the state"),
        ({"make": hooked}, "the model has hooks"),
        ({"make": around(Branching)}, "vmap cannot run"),
        ({"make": around(Reversing)}, "vmap cannot run"),
        ({"objective": Clipping}, "the objective overrides on_before_optimizer_step"),
        ({"objective": Scheduled}, "the objective has a learning-rate scheduler"),
        ({"objective": Skipping}, "the loss skips some batches"),
        ({"objective": Filtering}, "a step reads requires_grad"),
        ({"objective": Referring}, "a step uses references of its own"),
        ({"make": around(partial(Seldom, 8, 8))}, "a trial step leaves some weights"),
        ({"make": embedding}, "vmap would train the model's embedding differently"),
        ({"optimizer": torch.optim.RMSprop}, "the optimiser is RMSprop"),
        ({"optimizer": partial(OwnSgd, lr=0.1)}, "the optimiser is OwnSgd"),
        ({"optimizer": partial(SGD, maximize=True)}, "the optimiser uses maximize"),
    ],
)
def test_the_loop_takes_over_and_says_why(case, reason):
    assert_like_loop(make_jobs(**case), f"Executor: loop, because {reason}")


class Doubled(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, 2 * self.weight, self.bias)


class BySize(nn.Module):
    def forward(self, x):
        return x / len(x)


class AcrossTheBatch(nn.Module):
    def forward(self, x):
        return x.softmax(0)


def frozen():
    network = mlp()
    network[0].requires_grad_(False)
    return network


def twice():
    layer = nn.Linear(40, 40)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Linear(40, 3))


@pytest.mark.parametrize(
    "make",
    [around(partial(Doubled, 8, 8)), around(BySize), around(AcrossTheBatch), around(nn.PReLU), twice],
)
def test_what_only_looks_like_a_chain_is_not_taken_for_one(make):
    assert_like_loop(make_jobs(make), "with vmap")


def test_auto_leaves_vmap_out_where_it_would_not_pay():
    def normalised():
        return nn.Sequential(nn.Conv2d(1, 2, 5), nn.GroupNorm(1, 2), nn.Flatten(), nn.Linear(128, 3))

    check = partial(assert_like_loop, executor="auto", revision=2)
    check(make_jobs(normalised, IMAGE), "with vmap")
    check(make_jobs(normalised, IMAGE), "loop, because no fast path", revision=1)
    check(make_jobs(frozen, sizes=(4, 4)), "loop, because no fast path fits")
    check(make_jobs(frozen, sizes=(4,) * 8), "with vmap")


def test_a_loss_that_needs_three_samples_still_trains():
    def pairwise(output, y):
        return (output[0] - output[2]).square().sum()

    jobs = make_jobs(sizes=(4, 8), objective=partial(Descent, criterion=pairwise))
    assert_like_loop(jobs, "loop, because a trial step failed")


def test_the_trial_step_leaves_no_trace():
    jobs, state = make_jobs(around(Counting), sizes=(3,)), random.getstate()
    make_engine(jobs).mean_update(jobs)
    assert jobs[0].objective.network[1].sizes == []
    assert random.getstate() == state


def test_clients_whose_samples_differ_in_shape_go_to_the_loop():
    jobs = make_jobs(lambda: nn.Sequential(nn.Flatten(), mlp()))
    x, y = jobs[1].samples.take()
    jobs[1] = replace(jobs[1], samples=Samples.from_tensors(x.view(-1, 5, 8), y))
    assert_like_loop(jobs, "loop, because the clients' samples differ")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8), persistent=False)

    def forward(self, x):
        self.centre += x.detach().mean(0) / 10
        return x - self.centre


@pytest.mark.parametrize("executor", ["loop", "auto"])
def test_a_buffer_outside_the_state_dict_carries_nothing_from_client_to_client(executor):
    together = run(make_jobs(around(Remembering)), executor=executor)[0][1]
    alone = run(make_jobs(around(Remembering))[-1:], executor="loop")[0][1]
    torch.testing.assert_close(together["4"], alone["4"])


def test_each_notice_is_given_once():
    jobs, notices = make_jobs(), []
    engine = make_engine(jobs, notices)
    engine.mean_update(jobs)
    engine.mean_update(jobs[:2])
    assert len(notices) == 1
