"""Shadow federations: the real one with forgotten samples swapped for unseen ones, trained and erased."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from fl_unlearn.audit.case import REFERENCE, AuditCase
from fl_unlearn.audit.measures.scoring import Vector, score
from fl_unlearn.audit.retraining import in_batches, reseeded
from fl_unlearn.data.samples import JoinedSource, Rows, Samples
from fl_unlearn.engine.hardware.shared_store import SharedStore
from fl_unlearn.errors import DivergenceError, InputError
from fl_unlearn.events import Progress
from fl_unlearn.federation.loop import run_loop
from fl_unlearn.federation.runtime import Runtime
from fl_unlearn.federation.state import FederationState
from fl_unlearn.federation.stopwatch import Stopwatch
from fl_unlearn.keys import generator
from fl_unlearn.methods import METHODS, label_of
from fl_unlearn.storage.store import MemoryStore, Snapshot
from fl_unlearn.tensors import Weights
from fl_unlearn.training.modes import train
from fl_unlearn.unlearning.catalogue import load_method
from fl_unlearn.unlearning.unlearn import unlearn

Shadow = tuple[FederationState, Runtime]


@dataclass(frozen=True)
class Pairs:
    """Forgotten samples, each with an unseen twin of its class. A shadow trains on one of each pair."""

    target: Samples
    """All forgotten samples, client after client in sorted order."""
    positions: Rows
    """Of the paired ones in `target`."""
    twins: Samples

    @cached_property
    def pool(self) -> Samples:
        """The paired samples, then their twins."""
        return Samples.joined([self.target.at(self.positions), self.twins])


def memberships(case: AuditCase, pairs: Pairs, shadows: int) -> NDArray[np.bool_]:
    """[shadows, pool]. Every second shadow takes what the one before left, so each sample is in half."""
    keys = [case.training.key("audit", "shadow", "members", number) for number in range(shadows // 2)]
    first = np.stack([generator(key).random(len(pairs.twins)) < 0.5 for key in keys])
    originals = np.stack([first, ~first], axis=1).reshape(shadows, -1)
    return np.concatenate([originals, ~originals], axis=1)


@dataclass(frozen=True)
class _Margins:
    """For each model, a row for each shadow so far. `plan` tells a checkpoint of another audit from ours."""

    plan: dict[str, object]
    rows: dict[str, list[Vector]]

    def __len__(self) -> int:
        return max(map(len, self.rows.values()), default=0)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            {name: torch.from_numpy(np.stack(rows)) for name, rows in self.rows.items()}, self.plan
        )

    def restored(self, saved: Snapshot) -> "_Margins":
        rows = {name: list(table.cpu().numpy()) for name, table in saved.tensors.items()}
        return replace(self, rows=rows) if saved.notes == self.plan else self


def shadow_margins(case: AuditCase, pairs: Pairs, members: NDArray[np.bool_]) -> dict[str, Vector]:
    """For the untouched model and each method, every shadow's margins on the pool, as [shadows, pool]."""
    phase, methods, count = (
        replace(case.phase.part("shadows"), stopwatch=Stopwatch()),
        _methods(case),
        len(members),
    )

    shadows: Iterator[Shadow] | None = None

    def trained(number: int) -> Shadow:
        return train_shadow(case, _swapped(case, pairs, members[number]), number, methods)

    def step(done: _Margins) -> _Margins:
        nonlocal shadows
        shadows = shadows or in_batches(case, trained, range(count), len(done))
        scored = score(case, shadow_models(case, next(shadows), methods), pairs.pool)
        # A method that fails on one shadow drops out, since its rows would no longer match `members`.
        complete = [name for name in scored if len(done.rows.get(name, ())) == len(done)]
        return replace(
            done, rows={name: [*done.rows.get(name, ()), scored[name]["margin"]] for name in complete}
        )

    def report(done: _Margins) -> None:
        phase.listener(Progress(phase.name, len(done), count))

    start = _Margins({"models": sorted(methods), "pairs": len(pairs.twins)}, {})
    margins = run_loop(phase, start, step, lambda done: len(done) >= count, report)
    return {name: np.stack(rows[:count]) for name, rows in margins.rows.items() if len(rows) == len(margins)}


def _methods(case: AuditCase) -> dict[str, str]:
    """The method behind each model. Retraining needs no shadows: it sees neither sample of a pair."""
    known = {label_of(name): name for name in (*METHODS, *case.training.settings.methods)}
    return {name: known[name] for name in case.models if name in known and name != REFERENCE}


def _swapped(case: AuditCase, pairs: Pairs, members: NDArray[np.bool_]) -> dict[str, Samples]:
    """The target, with each twin that is a member in the place of its sample."""
    twins = np.flatnonzero(members[len(pairs.twins) :])
    source, rows = JoinedSource([pairs.target, pairs.twins]), np.arange(len(pairs.target))
    rows[pairs.positions[twins]] = len(pairs.target) + twins
    clients = sorted(case.target)
    spans = np.split(rows, np.cumsum([len(case.target[client]) for client in clients])[:-1])
    return {c: Samples(source, span, case.target[c].ids) for c, span in zip(clients, spans, strict=True)}


def train_shadow(
    case: AuditCase, target: Mapping[str, Samples], number: int, methods: Mapping[str, str]
) -> Shadow:
    """A federation with `target` in place of the real one, and with the history that the methods need."""
    real, clients = case.state, case.remaining.data
    for client, samples in target.items():
        clients[client] = _united(clients[client], samples) if client in clients else samples
    store = SharedStore(MemoryStore(), case.runtime.engine.ranks)
    runtime = replace(case.runtime, data=replace(case.runtime.data, clients=clients), store=store, quiet=True)
    keeps = {load_method(method).history or "" for method in methods.values()} - {"", "clusters"}
    training = reseeded(case.training, "shadow", number).throughout(
        lambda s: replace(s, keeps=frozenset(keeps))
    )
    untrained = replace(real, weights=real.initial, training=runtime.training(range(0)))
    return train(untrained, training, runtime, real.rounds_left), runtime


def shadow_models(case: AuditCase, shadow: Shadow, methods: Mapping[str, str]) -> dict[str, Weights]:
    """The shadow's model, untouched and erased as the real federation was."""
    state, runtime = shadow
    models = {case.before: state.weights}
    for name, method in methods.items():
        with suppress(DivergenceError, InputError):  # its model is then attacked with the untouched shadows
            models[name] = unlearn(state, case.request, method, runtime).weights
    return models


def _united(first: Samples, second: Samples) -> Samples:
    """One client's two parts, with the ids that they had."""
    return replace(Samples.joined([first, second]), ids=np.concatenate([first.ids, second.ids]))
