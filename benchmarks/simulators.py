"""fl-unlearn, pfl, fluke and the usual loop in turn, on the same data, model, batches and cores.

python -m benchmarks.simulators [--data data/mnist] [--device cuda]
"""

import os
import site
import subprocess
import sys
import venv
from argparse import Namespace
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory

import torch

from benchmarks.contenders.task import Task
from benchmarks.processes import Measurement, free_port, measure, ours, print_table
from benchmarks.workloads import WORKLOADS, arguments_of, best_rate, flops_per_sample, parser_for, plan
from fl_unlearn.data.cache import cache_folder

PEERS = {"pfl": "pfl==0.6.0", "fluke": "fluke-fl==0.8.1"}
CONTENDERS = ["fl-unlearn", "usual", "pfl", "fluke", "pfl-ranks", "fl-unlearn-ranks"]
"""Those with `-ranks` run a process for each core, instead of one process with a thread for each."""
ACCURACY_GAP = 0.01
LONG_ROUNDS = ("silo", "lenet")


def peer_python(peer: str, folder: Path) -> Path:
    """The peer's own environment. It sees this one's packages behind its own, so that all use one torch."""
    home = folder / peer
    if not (home / "ready").exists():
        print(f"Installing {PEERS[peer]} in {home}", file=sys.stderr)
        venv.create(home, clear=True)
        (next(home.glob("lib/python*/site-packages")) / "host.pth").write_text(
            "\n".join(site.getsitepackages())
        )
        wanted = [PEERS[peer], f"torch=={torch.__version__.partition('+')[0]}"]
        if subprocess.run([home / "bin/python", "-m", "pip", "install", "--quiet", *wanted]).returncode:
            raise SystemExit(f"{peer} would not install. Leave it out with --contenders.")
        (home / "ready").touch()
    return home / "bin/python"


def run(contender: str, arguments: list[str], task: Path, options: Namespace) -> Measurement:
    name, cores = contender.removesuffix("-ranks"), len(os.sched_getaffinity(0))
    ranks = 1 if name == contender else cores
    if name == "fl-unlearn":
        command = ours("train", *arguments, f"engine.accelerator={options.device}", ranks=ranks)
    else:
        python = peer_python(name, options.peers) if name in PEERS else sys.executable
        launcher = [
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            f"--master-port={free_port()}",
        ]
        module = f"benchmarks.contenders.{'with_' * (name in PEERS)}{name}"
        command = [python, *(launcher if ranks > 1 else []), "-m", module, task, options.device]
    return measure(command, threads=cores // ranks)


def report(workload: str, task: Task, results: dict[str, list[Measurement]], rate: float) -> bool:
    """Print the workload's table, and return whether all reached the same accuracy."""
    samples = [sum(len(rows) for _, rows in cohort) for cohort in task.rounds[1:]]
    floor = mean(samples) * flops_per_sample(task) / rate
    sizes = [len(rows) for cohort in task.rounds for _, rows in cohort]
    print(f"{workload}: clients of {min(sizes)} to {max(sizes)} samples; floor {floor:.3f} s a round\n")
    # Cohorts may differ in size, so rounds are compared by their seconds for a sample.
    seconds = {
        name: mean(samples) * median(s / n for run in runs for s, n in zip(run.rounds, samples, strict=True))
        for name, runs in results.items()
    }
    first = next(iter(seconds))
    rows = [
        [
            name,
            f"{seconds[name]:.3f}",
            f"{seconds[name] / seconds[first]:.2f}",
            f"{seconds[name] / floor:.2f}",
            f"{median(run.process for run in runs):.1f}",
            f"{max(run.peak for run in runs) / 2**20:.0f}"
            + f" + {runs[0].gpu_peak / 2**20:.0f} GPU" * bool(runs[0].gpu_peak),
            f"{runs[0].accuracy:.2%}",
        ]
        for name, runs in results.items()
    ]
    print_table(["", "Round, s", f"× {first}", "× floor", "Process, s", "Peak, MiB", "Accuracy"], rows)
    accuracies = [run.accuracy for runs in results.values() for run in runs]
    return max(accuracies) - min(accuracies) <= ACCURACY_GAP


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, help="unset: 10 on silo and lenet, and 30 on the others")
    parser.add_argument("--repeats", type=int, default=1, help="turns for each contender, interleaved")
    parser.add_argument("--peers", type=Path, default=cache_folder() / "peers", help="for their environments")
    options = parser.parse_args()
    if (options.rounds is not None and options.rounds < 2) or options.repeats < 1:
        parser.error("it takes at least 2 rounds and 1 repeat")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    options.peers = options.peers.resolve()
    contenders = options.contenders or CONTENDERS[: 4 if options.device == "cuda" else None]
    (rate, library), agree = best_rate(options.device), True
    hardware = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{len(os.sched_getaffinity(0))} cores"
    )
    print(f"torch {torch.__version__}, {hardware}, {rate / 1e9:.0f} GFLOP/s with {library}\n", flush=True)
    for workload in options.workloads:
        rounds = options.rounds or (10 if workload in LONG_ROUNDS else 30)
        arguments = arguments_of(workload, options.data, f"train.rounds={rounds}")
        task, results = plan(arguments), {contender: [] for contender in contenders}
        with TemporaryDirectory() as folder:
            torch.save(task, path := Path(folder, "task.pt"))
            for contender in contenders * options.repeats:
                results[contender].append(run(contender, arguments, path, options))
        agree &= report(workload, task, results, rate)
    if not agree:
        raise SystemExit(
            f"The accuracies differ by more than {ACCURACY_GAP:.0%}, so the work was not the same."
        )


if __name__ == "__main__":
    main()
