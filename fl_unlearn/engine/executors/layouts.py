"""Chooses the layout of tensors in which a statistic runs fastest."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn

from fl_unlearn.data.samples import Samples
from fl_unlearn.engine.executors import channels_last, onednn
from fl_unlearn.engine.jobs import Statistic
from fl_unlearn.engine.operations import Operation
from fl_unlearn.settings.engine import EngineSettings


def fastest_layout(
    network: nn.Module, statistic: Statistic, samples: Samples | None, settings: EngineSettings
) -> tuple[AbstractContextManager[object], int | None]:
    """The context in which to run the statistic on such samples, and any batch size that it wants."""
    if samples is not None and settings.executor != "loop":
        if channels_last.suits(network, samples):
            return channels_last.ChannelsLast(), channels_last.BATCH_SIZE
        is_first_order = isinstance(statistic, Operation) and statistic.first_order
        if is_first_order and settings.revision > 2 and onednn.suits(network, samples):
            return onednn.OneDnnLinear(), None
    return nullcontext(), None
