"""Runs a contender in fresh processes, and reads what they recorded."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@dataclass(frozen=True)
class Measurement:
    rounds: list[float]
    """The seconds of each round but the first, which warms up."""
    process: float
    peak: int
    """Resident bytes, summed over the ranks."""
    gpu_peak: int
    accuracy: float | None


def measure(command: Sequence[object], threads: int | None = None, folder: Path | None = None) -> Measurement:
    environment = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"} | OFFLINE
    environment |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)} if threads else {}
    with TemporaryDirectory() as scratch:
        folder, began = folder or Path(scratch), time.perf_counter()
        done = subprocess.run(
            list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - began
        if done.returncode:
            raise SystemExit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-3000:]}")
        ranks = [json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))]
    rounds = [end - start for start, end in pairwise(ranks[0]["ends"])]
    peaks = (sum(rank[name] for rank in ranks) for name in ("peak", "gpu_peak"))
    return Measurement(rounds, seconds, *peaks, ranks[0]["accuracy"])


def ours(*arguments: object, ranks: int = 1) -> list[object]:
    """The command that gives these arguments to `fl-unlearn`."""
    script = ROOT / "benchmarks/contenders/ours.py"
    if ranks == 1:
        return [sys.executable, "-P", script, *arguments]
    launcher = [Path(sys.executable).with_name("fabric"), "run", script, "--accelerator=cpu"]
    return [*launcher, f"--devices={ranks}", f"--main-port={free_port()}", *arguments]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)
