"""Two nodes over loopback against one rank. There is one launch, since a launch takes many seconds."""

from contextlib import chdir

import pytest
import torch

from tests.engine.on_ranks import RUNS, exercise, launch

pytestmark = pytest.mark.launcher


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("alone")):
        return exercise("cpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def ranks(folder):
    first, second = launch(folder, nodes=2, flags=["--accelerator=cpu", "--devices=1"], accelerator="cpu")
    return first, second


@pytest.mark.parametrize("case", ["many clients", "one client", "together"])
def test_two_ranks_give_one_ranks_results_and_agree_to_the_bit(alone, ranks, case):
    torch.testing.assert_close(ranks[0][case], alone[case])
    torch.testing.assert_close(ranks[0][case], ranks[1][case], rtol=0, atol=0)


@pytest.mark.parametrize("method", RUNS)
def test_two_nodes_train_and_erase_as_one_rank_does(alone, ranks, method):
    torch.testing.assert_close(ranks[0][method], alone[method], rtol=1e-3, atol=1e-4)
    original, erased = (next(iter(model.values())) for model in ranks[0][method].values())
    assert not torch.allclose(original, erased, rtol=1e-3, atol=1e-4)


def test_ridge_erases_to_the_bits_of_one_rank_that_never_had_the_data(alone, ranks):
    for rank in ranks:
        for weights in rank["ridge"].values():
            torch.testing.assert_close(weights, alone["ridge"]["never had"], rtol=0, atol=0)


def test_a_round_has_one_collective(ranks):
    assert [rank["collectives"] for rank in ranks] == [["c10d::allreduce_"]] * 2


def test_only_the_first_node_writes(ranks, folder):
    assert {path.name for path in (folder / "node-0").iterdir()} == RUNS.keys()
    assert not list((folder / "node-1").iterdir())


def test_a_client_that_fails_on_one_rank_is_named_on_all(ranks):
    for rank in ranks:
        assert "Client '3' diverged at local step 1" in rank["diverges"]
        assert "Client '3' must give (x, y) pairs" in rank["unreadable"]
