"""Statistics through oneDNN's linear layer, against torch's own."""

from unittest.mock import patch

import pytest
import torch
from torch import nn

from fl_unlearn.engine.executors import onednn
from fl_unlearn.engine.operations import Evaluate
from fl_unlearn.methods.unwinding.curvature import CurvatureProduct
from tests.engine.cases import make_engine, make_jobs

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def wide():
    return nn.Sequential(
        nn.Linear(40, 400), nn.Tanh(), nn.Linear(400, 300, bias=False), nn.Tanh(), nn.Linear(300, 3)
    )


def second_derivative(network, data):
    with torch.enable_grad():
        x = next(data.batches())[0].requires_grad_()
        (slope,) = torch.autograd.grad(network(x).sum(), x, create_graph=True)
        return {"curvature": torch.autograd.grad(slope.square().sum(), x)[0].sum(0)}


@pytest.mark.parametrize("name", ["evaluation", "curvature", "second derivative"])
def test_only_first_order_operations_use_it_and_they_give_the_same_sums(name):
    jobs = make_jobs(wide, sizes=(90, 5, 70), dtype=torch.float32)
    direction = torch.arange(sum(weight.numel() for weight in jobs[0].start.values())).sin()
    statistic = {"evaluation": Evaluate(), "curvature": CurvatureProduct({"vector": direction}, 8)}.get(
        name, second_derivative
    )
    found, used = [], []
    for is_faster in (False, True):
        with patch.object(onednn, "is_faster", return_value=is_faster), torch.profiler.profile() as profile:
            found.append(
                make_engine(jobs).measure(jobs[0].start, {j.client: j.samples for j in jobs}, statistic)
            )
        used.append(any("mkldnn_linear" in event.name for event in profile.events()))
    assert used == [False, name != "second derivative"]
    for key, expected in found[0].items():
        assert (found[1][key] - expected).norm() <= 0.01 * expected.norm()
