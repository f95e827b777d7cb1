"""Evaluation in shared batches, against each client's own."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from fl_unlearn.data.samples import Samples
from fl_unlearn.engine.operations import Evaluate, Operation
from fl_unlearn.engine.pools import pooled
from fl_unlearn.tasks import cross_entropy
from fl_unlearn.tasks.classification import Classification
from tests.engine.cases import make_engine, make_jobs


@pytest.mark.parametrize("own_sources", [False, True])
@pytest.mark.parametrize(
    ("criterion", "passes"),
    [(cross_entropy, 2), (nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5]).double()), 5)],
)
def test_the_totals_and_the_bill_are_those_of_each_client_alone(own_sources, criterion, passes):
    jobs, found, calls = make_jobs(sizes=(9, 300, 1, 400, 30), own_sources=own_sources), [], []
    jobs[0].objective.network.register_forward_hook(lambda *_: calls.append(1))
    for executor in ("loop", "auto"):
        calls.clear()
        engine = make_engine(jobs, executor=executor)
        engine.task = Classification(criterion=criterion)
        totals = engine.measure(jobs[0].start, {job.client: job.samples for job in jobs}, Evaluate())
        found.append((totals, engine.cost))
    torch.testing.assert_close(found[1][0], found[0][0], rtol=1e-5, atol=0)
    assert found[1][1] == found[0][1]
    assert len(calls) == passes


@dataclass(frozen=True, slots=True)
class Shifted(Operation):
    shift: torch.Tensor

    def __call__(self, network, data):
        return {}


def test_an_operation_with_slots_is_billed_for_its_tensors():
    jobs, sent = make_jobs(), []
    for size in (0, 10):
        engine = make_engine(jobs)
        engine.measure(jobs[0].start, {"0": jobs[0].samples}, Shifted(torch.zeros(size)))
        sent.append(engine.cost.bytes_sent)
    assert sent[1] - sent[0] == 40


def test_only_samples_of_one_form_share_a_pool():
    flat, wide = (Samples.from_tensors(torch.zeros(2, size), torch.zeros(2).long()) for size in (3, 4))
    doubles = replace(flat, source=replace(flat.source, x=flat.source.x.double()))
    pools = pooled({"a": flat, "b": wide, "c": doubles, "d": flat})
    assert {name: len(own) for name, own in pools.items()} == {"a": 4, "b": 2, "c": 2}
