"""The workloads: MNIST, FedAvg, one local epoch, SGD at 0.05, float32, and no evaluation between rounds."""

import time
from argparse import ArgumentParser
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders.task import Task
from fl_unlearn.data.cache import cache_folder
from fl_unlearn.data.loading import read_data
from fl_unlearn.engine.engine import Engine
from fl_unlearn.engine.hardware.ranks import Ranks
from fl_unlearn.engine.jobs import orders
from fl_unlearn.federation.cohort import Cohort
from fl_unlearn.federation.synchronous import round_jobs
from fl_unlearn.federation.training import Training
from fl_unlearn.models.building import build_network
from fl_unlearn.run.configuration import configure
from fl_unlearn.settings.engine import EngineSettings

_COMMON = "data.name=mnist backdoor.fraction=0 train.lr=0.05 train.evaluate_every=0 out=run"
_DEVICE = "model.name=mlp data.clients=1000 train.clients_per_round=100 train.batch_size=10"
WORKLOADS = {
    "silo": "model.name=mlp data.clients=10 train.batch_size=64",
    "device": _DEVICE,
    "lenet": "model.name=lenet5 data.clients=250 train.clients_per_round=50 train.batch_size=32",
    "resnet": "model.name=benchmarks.resnet:small_resnet data.clients=1000 train.clients_per_round=40 "
    "train.batch_size=10",
    "unequal": "model.name=mlp train.clients_per_round=20 train.batch_size=32",
    "momentum": f"{_DEVICE} train.momentum=0.9",
}


def parser_for(description: str) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument(
        "--data", type=lambda text: Path(text).resolve(), help="MNIST's folder; unset: download it"
    )
    return parser


def unequal_clients(data: Path | None) -> list[str]:
    """Arguments for MNIST dealt to 100 clients of log-normal sizes, at evenly spaced quantiles."""
    mnist = read_data(configure(None, arguments_of("silo", data)))
    train, test = mnist.clients["0"].source, mnist.test
    shares = np.exp(1.5 * torch.special.ndtri((torch.arange(100).double() + 0.5) / 100).numpy())
    rows = np.concatenate([samples.rows for samples in mnist.clients.values()])
    owners = np.searchsorted(np.cumsum(shares) / shares.sum(), (np.arange(len(rows)) + 0.5) / len(rows))
    held_out = {"x_test": test.source.x.numpy()[test.rows], "y_test": test.labels().numpy()}
    (path := cache_folder() / "unequal-mnist.npz").parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=train.x.numpy()[rows], y=train.y.numpy()[rows], client=owners, **held_out)
    return ["data.name=npz", f"data.root={path}"]


def arguments_of(workload: str, data: Path | None, *changes: str) -> list[str]:
    """The workload as `fl-unlearn` arguments."""
    words = [
        *_COMMON.split(),
        *WORKLOADS[workload].split(),
        *([f"data.root={data}"] if data else []),
        *(unequal_clients(data) if workload == "unequal" else []),
        *changes,
    ]
    return list({word.partition("=")[0]: word for word in words}.values())


def plan(arguments: list[str]) -> Task:
    """Exactly what `fl-unlearn train` does with these arguments, in a form that the others can follow."""
    settings = configure(None, arguments)
    data, train = read_data(settings), settings.train
    network, on_cpu = (
        build_network(settings.model, data.schema, settings.seed),
        EngineSettings(accelerator="cpu"),
    )
    cohort = Cohort(Engine(network, Ranks.start(on_cpu), on_cpu), data.clients)
    training = Training(settings, None, range(train.rounds), settings.seed)
    numbers = {client: number for number, client in enumerate(cohort.ids)}
    rounds = [
        [
            (numbers[job.client], torch.from_numpy(orders([job], 0)[0]))
            for job in round_jobs(cohort, {}, training, n)
        ]
        for n in training.rounds
    ]
    source = data.clients[cohort.ids[0]].source
    x, y = source.decode(source.x), source.y
    return Task(
        network, x, y, data.test.take(), len(cohort), rounds, train.batch_size, train.lr, train.momentum
    )


def flops_per_sample(task: Task) -> int:
    """The multiplications and additions of one sample's forward and backward pass."""
    with FlopCounterMode(display=False) as counter:
        functional.cross_entropy(deepcopy(task.network)(task.x[:1]), task.y[:1]).backward()
    return counter.get_total_flops()


def best_rate(device: str) -> tuple[float, str]:
    """The FLOP/s of the fastest of many large products, and the library that made it."""
    libraries = {"torch.mm": lambda matrix: torch.mm(matrix, matrix)}
    if device == "cpu":
        libraries["NumPy"] = lambda matrix: matrix.numpy() @ matrix.numpy()
        if torch.backends.mkldnn.is_available():
            libraries["oneDNN"] = lambda m: torch.ops.mkldnn._linear_pointwise(m, m, None, "none", [], "")
    rates = []
    for library, product in libraries.items():
        for side in (4096, 8192) if device == "cuda" else (768, 1536):
            matrix = torch.randn(side, side, device=device)
            for _ in range(20):
                began = time.perf_counter()
                product(matrix)[0, 0].item()
                rates.append((2 * side**3 / (time.perf_counter() - began), library))
    return max(rates)
