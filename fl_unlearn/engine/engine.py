"""The one way to clients' data: jobs and statistics go in, are spread over ranks, and come back summed."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import starmap
from typing import TypeVar

import torch
from torch import Tensor, nn

from fl_unlearn.data.samples import Batch, Samples
from fl_unlearn.engine import lockstep
from fl_unlearn.engine.divergence import divergence_error
from fl_unlearn.engine.executors.choice import execute
from fl_unlearn.engine.executors.layouts import fastest_layout
from fl_unlearn.engine.executors.loop import local_context
from fl_unlearn.engine.hardware.generators import seed
from fl_unlearn.engine.hardware.placement import Placement
from fl_unlearn.engine.hardware.ranks import Ranks
from fl_unlearn.engine.jobs import Group, Job, LocalData, Schedule, Statistic, Summary
from fl_unlearn.engine.operations import Evaluate, Operation, describe
from fl_unlearn.engine.parts import ConstantsChanged, constant_names, without_difference
from fl_unlearn.engine.pools import pooled
from fl_unlearn.entries import merge
from fl_unlearn.events import Listener, Notice, ignore
from fl_unlearn.models.normalisation import accept_lone_samples, has_batch_norm
from fl_unlearn.models.state import load_into, require_usable, without_infinite_buffers, without_traces
from fl_unlearn.objectives.ascent import StoppingAscent
from fl_unlearn.settings.engine import EngineSettings
from fl_unlearn.tasks import Task
from fl_unlearn.tasks.losses import is_built_in
from fl_unlearn.tensors import (
    NEW_VALUE,
    Tensors,
    Weights,
    accumulate,
    has_same_form,
    is_finite,
    size_in_bytes,
    zeros_like_update,
)

T = TypeVar("T")
Train = Callable[[Callable[[Group], None]], None]
"""Trains this rank's share of some jobs, and passes each finished group to its argument."""


@dataclass
class Cost:
    """What the clients have done so far. Every rank has the same totals."""

    rounds: int = 0
    samples_processed: int = 0
    bytes_sent: int = 0


class Engine:
    """Runs simulated clients' work on this process's share of them, and bills it.

    Every rank must make the same calls. An update names only the weights that local training can change.
    """

    is_remote = False
    """The clients are other machines, which run named operations only."""
    fewest_samples = 1
    """A client reports no sum over fewer samples."""
    offline: frozenset[str] = frozenset()
    """Remaining clients that cannot be reached."""

    def __init__(
        self,
        network: nn.Module,
        ranks: Ranks,
        settings: EngineSettings,
        listener: Listener = ignore,
        task: Task | None = None,
    ):
        require_usable(network)
        network = without_infinite_buffers(network) if settings.revision == 1 else network
        self.network = accept_lone_samples(network.to(ranks.device))
        """A scratch copy, which jobs and statistics load their own weights into. Objectives wrap it."""
        self.ranks, self.settings, self.listener, self.task = ranks, settings, listener, task or Task()
        self.place = Placement.on(ranks.device, bf16=settings.precision == "bf16")
        self.cost = Cost()
        self._announced: set[Notice] = set()
        self._seen_changing: set[str] = set()
        self._has_batch_norm = has_batch_norm(network)

    @property
    def _evens_batches(self) -> bool:
        needs_company = self._has_batch_norm or self.task.form.is_joint or self.task.form.mixes_samples
        return needs_company and self.settings.revision > 1

    @property
    def _may_pool(self) -> bool:
        """Whether clients may share an evaluation's batches. Its totals change only by rounding."""
        is_plain = self.task.kind == "classification" and is_built_in(self.task.criterion)
        is_fast = self.settings.revision > 2 and self.settings.executor != "loop" and not self.is_remote
        return is_plain and is_fast and not self._evens_batches

    def fitted(self, schedule: Schedule) -> Schedule:
        """The schedule without a tiny last batch, if samples affect each other as under BatchNorm."""
        return replace(schedule, even=True) if self._evens_batches else schedule

    def changing(self, weights: Weights, network: nn.Module | None = None) -> Weights:
        """The part of `weights` that training can change. Only this is sent, averaged and billed."""
        constants = constant_names(self.network if network is None else network) - self._seen_changing
        return {name: tensor for name, tensor in weights.items() if name not in constants}

    def mean_update(self, jobs: Sequence[Job]) -> Tensors:
        """The mean of the jobs' updates, weighted by `job.weight`. One collective."""
        return self.mean_update_and_summaries(jobs, {})[0]

    def mean_update_and_summaries(
        self, jobs: Sequence[Job], summaries: Mapping[str, Summary]
    ) -> tuple[Tensors, dict[str, Tensors]]:
        """The same mean to the last bit, and a summary of the update of each client in `summaries`."""
        found: dict[str, Tensors] = {}

        def weighted_sum(start: Weights, train: Train) -> Tensors:
            total, failure = zeros_like_update(start, self.ranks.device), None

            def add(group: Group) -> None:
                if any(job.client in summaries for job in group.jobs):
                    group.update(0, ())  # a group that is first asked for its sum may keep no updates
                group.add_to(total)
                for index, job in enumerate(group.jobs):
                    if job.client in summaries:
                        found[job.client] = summaries[job.client](job, group.update(index, start))

            try:
                train(add)
            except Exception as error:
                # NaN tells the other ranks of it, so a round that goes well needs no second collective.
                failure = error
                for tensor in total.values():
                    tensor.fill_(torch.nan)
            if not is_finite(reduced := self.ranks.all_reduce(total)):
                self.ranks.raise_any(failure)
                raise divergence_error(jobs, self.ranks, self.place)
            return reduced

        weight = sum(job.weight for job in jobs)
        total, values = self._train(jobs, weighted_sum)
        mean = {name: tensor.div_(weight) for name, tensor in total.items()} | values
        return mean, self.ranks.gather(found) if summaries else {}

    def total(self, jobs: Sequence[Job], summary: Summary) -> Tensors:
        """The sum over the jobs of a summary of each update, such as its Gram matrices.

        A sum that has all of an update's names is an update, and gets the new values that one would hold.
        """
        names: set[str] = set()

        def summed(start: Weights, train: Train) -> Tensors:
            nonlocal names
            total, names = Tensors(), set(start)

            def add(group: Group) -> None:
                for index, job in enumerate(group.jobs):
                    accumulate(total, summary(job, group.update(index, start)))

            self.ranks.on_all(lambda: train(add))
            if not is_finite(reduced := self.ranks.sum(total)):
                raise divergence_error(jobs, self.ranks, self.place)
            return reduced

        total, values = self._train(jobs, summed)
        return total | values if names <= total.keys() else total

    def together(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Run independent trainings in step, so that one executor trains a round of them all."""
        return lockstep.together(tasks, self._execute)

    def measure(self, weights: Weights, clients: Mapping[str, Samples], statistic: Statistic) -> Tensors:
        """The sum over the clients of a statistic of their data."""
        total: Tensors = {}
        pools = pooled(clients) if isinstance(statistic, Evaluate) and self._may_pool else clients
        self._measure(weights, pools, statistic, lambda _, result: accumulate(total, result))
        total = self.ranks.sum(total)
        if unbilled := len(clients) - len(pools):
            self.cost.bytes_sent += unbilled * (size_in_bytes(self.changing(weights)) + size_in_bytes(total))
        return total

    def measure_each(
        self, weights: Weights, clients: Mapping[str, Samples], statistic: Statistic
    ) -> dict[str, Tensors]:
        """Each client's own statistic. Memory grows with the number of clients."""
        local: dict[str, Tensors] = {}
        self._measure(weights, clients, statistic, local.__setitem__)
        results = self.ranks.gather(local)
        return {client: results[client] for client in clients}

    def per_sample(
        self, weights: Weights, samples: Samples, score: Callable[[Tensor, Tensor], Tensors]
    ) -> Tensors:
        """`score(output, y)` of every batch, concatenated in order. It is evaluation, and is not billed."""

        def scores(network: nn.Module, data: LocalData) -> list[Tensors]:
            return list(starmap(score, self.task.pooled(data.outputs(network))))

        return self._scored(weights, samples, scores)

    def per_batch(
        self,
        weights: Weights,
        samples: Samples,
        score: Callable[[nn.Module, Batch], Tensors],
        batch_size: int | None = None,
    ) -> Tensors:
        """`per_sample` for a `score(network, batch)` that runs the network itself."""
        return self._scored(
            weights, samples, lambda network, data: [score(network, b) for b in data.batches(batch_size)]
        )

    def _scored(
        self, weights: Weights, samples: Samples, score: Callable[[nn.Module, LocalData], list[Tensors]]
    ) -> Tensors:
        def scores(network: nn.Module, data: LocalData) -> Tensors:
            return _concatenate(score(network, data))

        # A joint loss must see the same samples together, however many ranks there are.
        size = len(samples) if self.task.form.is_joint else -(-len(samples) // self.ranks.size)
        shards = {str(at): samples.at(slice(at, at + size)) for at in range(0, len(samples), size)}
        with self.unbilled():
            return _concatenate(list(self.measure_each(weights, shards, scores).values()))

    @contextmanager
    def unbilled(self) -> Iterator[None]:
        """For work that no client does, such as the server's own evaluation."""
        cost, self.cost = self.cost, Cost()
        try:
            yield
        finally:
            self.cost = cost

    def _train(
        self, jobs: Sequence[Job], reduce: Callable[[Weights, Train], Tensors], reshaped: Sequence[str] = ()
    ) -> tuple[Tensors, Tensors]:
        """Call `reduce` with the weights that can change and a way to train the jobs, and bill them.

        Returns its result, and the merged new values of the entries that can have no difference.
        """
        sent, skipped = self.changing(jobs[0].start, jobs[0].objective.network), 0
        by_value = without_difference((job.start for job in jobs), self._seen_changing).union(reshaped)
        start = {name: tensor for name, tensor in sent.items() if name not in by_value}
        constants, work = (jobs[0].start.keys() - start.keys()) | by_value, [job.work for job in jobs]
        values: dict[str, Tensors] = {}
        share = self.ranks.local_share(jobs, work)

        def train(use: Callable[[Group], None]) -> None:
            def take(group: Group) -> None:
                nonlocal skipped
                if new := group.new_values:
                    if names := sorted(new.keys() - by_value):
                        old = group.jobs[0].start
                        raise ConstantsChanged(
                            names, [n for n in names if not has_same_form(new[n], old.get(n))]
                        )
                    values[group.jobs[0].client] = new
                skipped += group.skipped
                use(group)

            cost = self.cost
            try:
                lockstep.submit(lockstep.Order(share, frozenset(constants), take), self._execute)
            finally:
                self.cost = cost  # other trainings may have begun phases of their own

        try:
            total = reduce(start, train)
        except ConstantsChanged as change:
            self._seen_changing.update(change.args[0])
            return self._train(jobs, reduce, [*reshaped, *change.args[1]])
        if any(isinstance(job.objective, StoppingAscent) for job in jobs):
            (skipped,) = self._sum_counts([skipped])
        download_and_upload = 2 * size_in_bytes(sent)
        corrections = sum(size_in_bytes(job.correction) for job in jobs)
        self._bill(sum(work) - skipped, len(jobs) * download_and_upload + corrections)
        return total, self._merged(jobs, self.ranks.gather(values)) if by_value else {}

    def _execute(self, jobs: Sequence[Job], constants: Set[str]) -> Generator[Group, None, None]:
        alike: dict[tuple[int, Schedule], list[Job]] = {}
        for job in jobs:
            alike.setdefault((id(job.objective), job.schedule), []).append(job)
        with self.place.deterministic():
            for batch in alike.values():
                yield from execute(batch, constants, self.settings, self.place, self._announce)

    def _merged(self, jobs: Sequence[Job], values: Mapping[str, Tensors]) -> Tensors:
        """For each entry, the mean of the new values of the clients that changed it."""
        merged = {}
        for name in sorted({name for own in values.values() for name in own}):
            senders = [job for job in jobs if name in values.get(job.client, ())]
            entry = merge([values[job.client][name] for job in senders], [job.weight for job in senders])
            merged[NEW_VALUE + name] = entry.to(self.ranks.device)
        return merged

    def _announce(self, notice: Notice) -> None:
        if notice not in self._announced:
            self._announced.add(notice)
            self.listener(notice)

    def _measure(
        self,
        weights: Weights,
        clients: Mapping[str, Samples],
        statistic: Statistic,
        use: Callable[[str, Tensors], None],
    ) -> None:
        """Pass the statistic of each of this rank's clients to `use`, and bill all clients."""
        arguments = describe(statistic).tensors if isinstance(statistic, Operation) else {}
        download = size_in_bytes(self.changing(weights)) + size_in_bytes(arguments)

        def measure_local_share() -> list[int]:
            load_into(self.network, weights).eval()
            share = self.ranks.local_share(list(clients), [len(samples) for samples in clients.values()])
            first = clients[share[0]] if share else None
            layout, size = fastest_layout(self.network, statistic, first, self.settings)
            read, sent = 0, 0
            with torch.no_grad(), local_context(0, self.ranks.device):
                for client in share:
                    data = LocalData(
                        client, clients[client], self.place, self.task, size, even=self._evens_batches
                    )
                    seed(0, self.ranks.device)
                    with layout:
                        result = statistic(self.network, data)
                    read, sent = read + data.read, sent + download + size_in_bytes(result)
                    use(client, result)
                    del result  # Gram matrices can outweigh the model
            return [read, sent]

        # cuDNN's recurrent layers have no backward pass in evaluation mode, and statistics may need one.
        recurrent = any(isinstance(module, nn.RNNBase) for module in self.network.modules())
        with self.place.deterministic(cudnn=not recurrent), without_traces(self.network.eval()):
            counts = self.ranks.on_all(measure_local_share)
        self._bill(*self._sum_counts(counts))

    def _sum_counts(self, counts: list[int]) -> list[int]:
        return self.ranks.all_reduce({"counts": torch.tensor(counts)})["counts"].tolist()

    def _bill(self, samples: int, sent: int) -> None:
        self.cost.rounds += 1
        self.cost.samples_processed += samples
        self.cost.bytes_sent += sent


def _concatenate(parts: Sequence[Tensors]) -> Tensors:
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
