"""Start-up, `unwind` and the audits on digits, in fresh processes of the command line.

python -m benchmarks.commands [--against FOLDER]

FOLDER is a checkout of another commit, which takes turns with this one at start-up and the deep audit.
"""

import os
import re
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.processes import OFFLINE, ROOT, print_table


def timed_lines(words: list[str], checkout: Path) -> list[tuple[float, str]]:
    """Each line that Python prints with these arguments, and the seconds until it did."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": ""} | OFFLINE
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-u", *words], cwd=folder, env=environment, **output
        ) as process:
            lines = [(time.perf_counter() - began, line) for line in process.stdout]
    if process.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{''.join(line for _, line in lines[-20:])}")
    return lines


def phases(words: str, checkout: Path) -> dict[str, tuple[float, float]]:
    """For each phase of a command: the seconds that it took, and those from the launch until its end."""
    lines = timed_lines(["-m", "fl_unlearn", *words.split()], checkout)
    ends = ((at, re.match(r"(\w+) +done in ([\d.]+) s", line)) for at, line in lines)
    return {match[1]: (float(match[2]), at) for at, match in ends if match}


def figures(checkout: Path) -> dict[str, float]:
    found = {
        "Importing Lightning": timed_lines(["-c", "import lightning; print()"], checkout)[-1][0],
        "Until a first round has ended": phases("train train.rounds=1", checkout)["train"][1],
        "Deep audit": phases("run --config audit/deep", checkout)["audit"][0],
    }
    ordinary = (
        phases("run backdoor.fraction=0 methods=[retrain,unwind]", checkout) if checkout == ROOT else {}
    )
    return found | {name: seconds for name, (seconds, _) in ordinary.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=lambda text: Path(text).resolve(), metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=3, help="turns for each, after one to warm up")
    options = parser.parse_args()
    checkouts, found = [ROOT, *([options.against] if options.against else [])], defaultdict(list)
    for checkout in checkouts * (1 + options.repeats):
        for name, seconds in figures(checkout).items():
            found[name, checkout].append(seconds)

    def cell(turns: list[float]) -> str:
        return f"{median(turns):.2f} ({min(turns):.2f} to {max(turns):.2f})" if turns else ""

    names = dict.fromkeys(name for name, _ in found)
    rows = [[name, *(cell(found[name, checkout][1:]) for checkout in checkouts)] for name in names]
    print_table(["Seconds", *(checkout.name for checkout in checkouts)], rows)


if __name__ == "__main__":
    main()
