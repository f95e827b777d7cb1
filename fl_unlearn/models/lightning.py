"""Recognising a LightningModule's own training code, from `lightning` or `pytorch_lightning`."""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from fl_unlearn.errors import InputError, UnlearningWarning
from fl_unlearn.models.state import without_traces

STEP_HOOKS = ("on_train_batch_start", "on_before_optimizer_step", "on_train_batch_end")
BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
TRAINER_HOOKS = (
    *BATCH_HOOKS,
    "configure_callbacks", "on_fit_start", "on_train_epoch_start", "on_before_zero_grad",
    "optimizer_zero_grad", "on_before_backward", "backward", "on_after_backward",
    "configure_gradient_clipping", "optimizer_step", "lr_scheduler_step", "on_train_epoch_end",
    "on_train_end", "on_fit_end", "training_epoch_end", "training_step_end",
)  # fmt: skip
"""The hooks of training that only a `Trainer` calls. It refuses the last two, which Lightning has removed."""
TRAINING_HOOKS = ("training_step", "configure_optimizers", "on_train_start", *STEP_HOOKS, *TRAINER_HOOKS)


class NeedsTrainer(Exception):
    """The user's code has asked for something that only a `lightning.Trainer` has."""


def _base_of(kind: type) -> Any:
    return next((base for base in reversed(kind.__mro__) if base.__name__ == "LightningModule"), None)


def is_lightning(module: nn.Module) -> bool:
    """Whether it is a LightningModule of either package."""
    return "_automatic_optimization" in vars(module)


def package_of(module: nn.Module) -> ModuleType:
    """`lightning.pytorch` or `pytorch_lightning`. Each one's `Trainer` takes only its own modules."""
    return import_module(_base_of(type(module)).__module__.removesuffix(".core.module"))


def unwrapped(network: nn.Module) -> Any:
    """The module that `torch.compile` or `DataParallel` has wrapped, or else the network itself."""
    inner = getattr(network, "module" if isinstance(network, nn.DataParallel) else "_orig_mod", None)
    return network if inner is None else unwrapped(inner)


def overrides(network: nn.Module, hook: str) -> bool:
    """Whether the network is a LightningModule with its own version of a hook."""
    return first_overridden(network, [hook]) is not None


def first_overridden(network: nn.Module, hooks: Iterable[str]) -> str | None:
    """The first of these hooks of which the network is a LightningModule with its own version."""
    if not is_lightning(module := unwrapped(network)):
        return None
    base, found = _base_of(type(module)), ((hook, getattr(module, hook, None)) for hook in hooks)
    return next(
        (hook for hook, own in found if getattr(own, "__func__", own) is not getattr(base, hook, None)), None
    )


def has_training_code(network: nn.Module) -> bool:
    """Whether the network is a LightningModule that has any say in how it is trained."""
    return first_overridden(network, TRAINING_HOOKS) is not None


def trainer_feature(module: Any) -> str | None:
    """What a LightningModule can be seen to have that needs a `Trainer`, if anything."""
    if not module.automatic_optimization:
        return "manual optimisation"
    if overrides(module, "training_step") and len(inspect.signature(module.training_step).parameters) == 1:
        return "a training_step of one argument"
    return first_overridden(module, TRAINER_HOOKS)


def build_layers(network: nn.Module) -> None:
    """Call a LightningModule's `setup` and `configure_model`. A layer made anew keeps its weights."""
    module, before = unwrapped(network), dict(network.named_parameters())
    for hook, arguments in (("setup", ["fit"]), ("configure_model", [])):
        try:
            if overrides(module, hook):
                getattr(module, hook)(*arguments)
        except Exception as error:  # it may only load data, which clients bring themselves
            text = f"{type(module).__name__}.{hook} failed, and is left out. {type(error).__name__}: {error}"
            warnings.warn(text, UnlearningWarning, stacklevel=2)
    for name, weight in network.named_parameters():
        if (old := before.get(name, weight)) is not weight and not is_lazy(old) and old.shape == weight.shape:
            weight.data = old.data


def require_same_batches(network: nn.Module, batch: Any, device: torch.device) -> None:
    """Refuse hooks that change a batch outside training, since evaluation and erasure only call `forward`."""
    module = unwrapped(network)
    stages = dict.fromkeys(["training", "validating", "sanity_checking", "predicting"], False)
    for hook in (hook for hook in BATCH_HOOKS if overrides(module, hook)):
        arguments = [device, 0] if hook == "transfer_batch_to_device" else [0]
        with without_traces(module.eval()):
            module.trainer = SimpleNamespace(**stages, testing=True, current_epoch=0, global_step=0)
            try:
                found = getattr(module, hook)(deepcopy(batch), *arguments)
                torch.testing.assert_close(found, batch, rtol=0, atol=0, check_device=False)
            except Exception as error:
                raise InputError(
                    f"{type(module).__name__}.{hook} changes batches outside training too, but evaluation "
                    "and erasure call only `forward`. Move that into `forward` or the Dataset, or put it "
                    "under `if self.trainer.training`."
                ) from error


class _NoTrainer:
    """Stands in for the `Trainer`, so that nothing reads a default such as `current_epoch = 0` unnoticed."""

    barebones = True  # `self.log` then returns at once

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("__") else NeedsTrainer(name)

    def __setattr__(self, name: str, value: object) -> None:
        raise NeedsTrainer(name)


@contextmanager
def without_trainer(objective: Any) -> Iterator[None]:
    """Within this, any use of `self.trainer` raises `NeedsTrainer`."""
    modules = [m for m in objective.modules() if is_lightning(m) and vars(m)["_trainer"] is None]
    for module in modules:
        vars(module)["_trainer"] = _NO_TRAINER if objective.has_trainer else None
    try:
        yield
    finally:
        for module in modules:
            vars(module)["_trainer"] = None


_NO_TRAINER = _NoTrainer()
