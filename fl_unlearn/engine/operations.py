"""Clients' work in a form that can be sent: a name, plain settings and tensors.

There are two kinds. An `Operation` computes statistics of a client's data, and an `Objective` trains on it.
Both are described by their constructor's arguments, so a client needs no code from the server.
The simulator also runs closures and users' own objectives, which have no such description.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fl_unlearn import objectives
from fl_unlearn.engine.jobs import LocalData
from fl_unlearn.errors import InputError, unknown
from fl_unlearn.objectives import Objective
from fl_unlearn.tasks import Criterion
from fl_unlearn.tensors import Tensors, accumulate, entries_of, prefixed

_OPTIMIZERS = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}
_NAMED: dict[str, type] = {name: found for name, found in vars(objectives).items() if isinstance(found, type)}


class Operation(ABC):
    """A named statistic. Subclass it as a frozen dataclass whose fields are JSON values or tensors."""

    first_order: ClassVar[bool] = False
    """It runs only plain forward and backward passes of the network, so faster kernels may stand in."""

    def __init_subclass__(cls) -> None:
        _NAMED[cls.__name__] = cls

    @abstractmethod
    def __call__(self, network: nn.Module, data: LocalData) -> Tensors:
        """One client's result. The clients' results add up."""


@dataclass(frozen=True)
class Evaluate(Operation):
    """The task's totals on a client's data, such as its loss and its correct predictions."""

    first_order = True

    def __call__(self, network: nn.Module, data: LocalData) -> Tensors:
        totals: Tensors = {}
        for output, y in data.task.pooled(data.outputs(network)):
            accumulate(totals, data.task.totals(output, y))
        return totals


@dataclass(frozen=True)
class Message:
    """An operation or an objective on its way to a client."""

    name: str
    settings: dict[str, Any]
    """Plain JSON."""
    tensors: Tensors


def encode(work: object) -> Message:
    """Describe an operation or a built-in objective. The network and the loss are the client's own."""
    kind = type(work)
    if _NAMED.get(kind.__name__) is not kind:
        raise InputError(f"{kind.__name__} is not a named operation, so only simulated clients can run it.")
    return describe(work)


def describe(work: object) -> Message:
    """The constructor's arguments, sorted into settings and tensors, whether or not the class is named."""
    message = Message(type(work).__name__, {}, {})
    for name in inspect.signature(type(work)).parameters.keys() - {"network", "criterion"}:
        value: Any = getattr(work, name)
        value = entries_of(value) if isinstance(value, nn.Module) else value
        if name == "optimizer":
            if getattr(value, "func", None) not in _OPTIMIZERS.values():
                raise InputError(f"Only simulated clients can use an optimiser outside {list(_OPTIMIZERS)}.")
            message.settings[name] = [value.func.__name__, value.keywords]
        elif isinstance(value, Tensor):
            message.tensors[name] = value
        elif isinstance(value, Mapping) and isinstance(next(iter(value.values()), None), Tensor):
            message.tensors.update(prefixed(name, value))
        else:
            message.settings[name] = value
    return message


def decode(message: Message, network: nn.Module, criterion: Criterion) -> Operation | Objective:
    """The work that `encode` described, on a client's own network and loss."""
    if message.name not in _NAMED:
        raise unknown("operation", message.name, _NAMED)
    kind, arguments = _NAMED[message.name], dict(message.settings)
    for key, tensor in message.tensors.items():
        argument, _, name = key.partition("/")
        if name:
            arguments.setdefault(argument, {})[name] = tensor
        else:
            arguments[argument] = tensor
    if "optimizer" in arguments:
        name, options = arguments["optimizer"]
        arguments["optimizer"] = partial(_OPTIMIZERS[name], **options)
    own = {"network": network, "criterion": criterion}
    return kind(**arguments | {name: own[name] for name in own.keys() & inspect.signature(kind).parameters})
