"""Turns a traced chain of operations into the stages that run it."""

from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from fl_unlearn.engine.executors.batching.stacks import StackedWeight
from fl_unlearn.engine.executors.batching.tracing import Graph, Op
from fl_unlearn.engine.executors.fused.linear import LowRank, StackedMatrix
from fl_unlearn.engine.executors.fused.narrow import NarrowConvolution, suits_narrow
from fl_unlearn.engine.executors.fused.stages import (
    Autograd,
    Convolution,
    Linear,
    Relayout,
    Relu,
    Reshape,
    Stage,
)

_POOL_DEFAULTS = {"stride": None, "padding": 0, "dilation": 1, "ceil_mode": False}


def simplified(chain: Graph, network: nn.Module) -> Graph:
    """The same function for less work: max pooling moves before a ReLU, and joins its convolution."""
    ops: list[Op] = []
    for op in chain.ops:
        relus = []
        while op.kind == "max_pool" and ops and ops[-1].kind == "relu":
            relus.append(replace(ops.pop(), shape=op.shape))
        if ops and _can_join(ops[-1], op) and suits_narrow(network.get_parameter(ops[-1].weight)):
            op = replace(ops.pop(), kind="pooled_conv", shape=op.shape)
        ops += [op, *relus]
    return replace(chain, ops=tuple(ops))


def _can_join(convolution: Op, pool: Op) -> bool:
    """Whether these are a plain convolution and a plain 2×2 max pooling."""
    if (convolution.kind, pool.kind) != ("conv", "max_pool"):
        return False
    stride, _, dilation, groups = convolution.args
    given = dict(zip(("kernel_size", *_POOL_DEFAULTS), pool.args, strict=False))
    window = _POOL_DEFAULTS | given | dict(pool.options)
    halves = all(side in (2, (2, 2)) for side in (window["kernel_size"], window["stride"] or 2))
    plain = (window["padding"], window["dilation"], window["ceil_mode"]) == (0, 1, False)
    return halves and plain and (stride, dilation, groups) == ((1, 1), (1, 1), 1)


def build_stages(chain: Graph, weights: Mapping[str, StackedWeight | LowRank]) -> list[Stage]:
    """A stage for each operation, with a change of layout wherever rows and images meet."""
    stages: list[Stage] = []
    shape, images, after_layer = chain.shape, False, False
    for op in chain.ops:
        wants_images = op.kind in ("conv", "pool", "max_pool")
        if op.kind not in ("relu", "elementwise") and wants_images != images:
            stages.append(Relayout(shape[0], images := wants_images))
        if op.kind == "reshape":
            stages.append(Reshape(shape, op.shape))
        elif op.kind == "relu":
            stages.append(Relu(in_place=after_layer))
        elif op.weight:
            stages.append(_layer(op, weights, first=op.weight == chain.weights[0]))
        else:
            stages.append(Autograd(op))
        shape, after_layer = op.shape, bool(op.weight)
    return [*stages, Relayout(shape[0], to_images=False)] if images else stages


def _layer(op: Op, weights: Mapping[str, StackedWeight | LowRank], first: bool) -> Stage:
    weight, bias = weights[op.weight], weights[op.bias] if op.bias else None
    assert not isinstance(bias, LowRank)
    if isinstance(weight, StackedMatrix | LowRank):
        return Linear(weight, bias, first)
    return (NarrowConvolution if op.kind == "pooled_conv" else Convolution)(op, weight, bias, first)
