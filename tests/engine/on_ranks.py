"""What the launcher tests compare. They call `exercise` on one rank, and have `fabric run` run it on two."""

import os
import runpy
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from benchmarks.processes import ROOT, free_port
from fl_unlearn.data.samples import DatasetSource, Samples
from fl_unlearn.errors import FlUnlearnError
from tests.engine.cases import make_engine, make_jobs, three_trainings
from tests.ridge.cases import in_turn

_SHORT = ["data.clients=6", "train.rounds=4", "audit.enabled=false", "wandb.mode=disabled"]
RUNS = {"sfu": ["methods=[sfu]"], "knot": ["methods=[knot]", "train.mode=knot", "knot.clusters=2"]}


def exercise(accelerator):
    jobs = make_jobs()
    engine = make_engine(jobs, accelerator=accelerator)
    start = {name: weight.to(engine.ranks.device) for name, weight in jobs[0].start.items()}
    jobs = [replace(job, start=start) for job in jobs]
    found = {"many clients": _ask(engine, jobs), "one client": _ask(engine, jobs[1:2])}
    found["together"] = engine.together(three_trainings(engine, jobs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engine.mean_update(jobs)
    found["collectives"] = [event.name for event in profile.events() if event.name.startswith("c10d::")]

    # The smaller of two clients goes to the second rank.
    large, small = jobs[2], jobs[3]
    infinite = replace(small.samples.source, scale=torch.tensor(torch.inf).double())
    for name, source in {
        "diverges": infinite,
        "unreadable": DatasetSource(["text"] * 36, "Client '3'"),
    }.items():
        try:
            engine.mean_update([large, replace(small, samples=Samples.of(source, small.samples.rows))])
        except FlUnlearnError as error:
            found[name] = str(error)

    found["ridge"] = in_turn(settings={"engine.accelerator": accelerator}, fabric=engine.ranks.fabric)

    for name, arguments in RUNS.items():
        words = ["federate.py", *_SHORT, *arguments, f"engine.accelerator={accelerator}", f"out={name}"]
        with patch.object(sys, "argv", words):
            try:
                runpy.run_path(str(ROOT / "launch/federate.py"), run_name="__main__")
            except SystemExit as end:
                assert not end.code
        if engine.ranks.is_global_zero:
            found[name] = {m: load_file(f"{name}/models/{m}.safetensors") for m in ("original", name)}
    return found


def _ask(engine, jobs):
    clients, start = {job.client: job.samples for job in jobs}, jobs[0].start

    def labels(network, data):
        return {"sum": sum(y.sum() for _, y in data.batches())}

    return {
        "mean": engine.mean_update_and_summaries(jobs, dict.fromkeys(clients, lambda _, update: update)),
        "total": engine.total(jobs, lambda _, update: {"gram": update["0.weight"].T @ update["0.weight"]}),
        "statistic": engine.measure(start, clients, labels),
        "each": engine.measure_each(start, clients, labels),
        "outputs": engine.per_sample(start, jobs[0].samples, lambda output, y: {"output": output}),
        "cost": asdict(engine.cost),
    }


def launch(folder, nodes, flags, accelerator):
    """Each rank's findings. Every node works in a folder of its own, as if they shared no disk."""
    fabric = [Path(sys.executable).with_name("fabric"), "run", __file__, *flags, f"--num-nodes={nodes}"]
    command = [*fabric, "--main-address=127.0.0.1", f"--main-port={free_port()}", accelerator, folder]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment |= dict.fromkeys(
        ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
    )
    launchers = []
    try:
        for node in range(nodes):
            (home := folder / f"node-{node}").mkdir()
            launchers.append(subprocess.Popen([*command, f"--node-rank={node}"], cwd=home, env=environment))
        assert [launcher.wait(timeout=600) for launcher in launchers] == [0] * nodes
    finally:
        for launcher in launchers:
            launcher.terminate()
    return [torch.load(path, map_location="cpu") for path in sorted(folder.glob("*.pt"))]


if __name__ == "__main__":
    torch.save(exercise(sys.argv[1]), Path(sys.argv[2], f"{os.environ['RANK']}.pt"))
