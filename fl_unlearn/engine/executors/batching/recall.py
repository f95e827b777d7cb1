"""Keeps an objective's graph from round to round, since a trial can take longer than a small round."""

from collections.abc import Callable, Hashable
from types import NoneType
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from fl_unlearn.engine.executors.batching.tracing import Graph
from fl_unlearn.objectives import Objective

_PLAIN = frozenset({NoneType, bool, int, float, str})
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"training"}

_graphs: WeakKeyDictionary[Objective, tuple[Hashable, Graph]] = WeakKeyDictionary()


def traced_once(
    objective: Objective, sample: Tensor, sizes: Callable[[], set[int]], trace: Callable[[], Graph]
) -> Graph:
    """`trace()`, unless the objective's last one saw the same network, form of sample and batch sizes."""
    structure = _structure(objective.network)

    def conditions(graph: Graph) -> Hashable:
        return structure, sample.shape, sample.dtype, graph.asks_size and frozenset(sizes())

    known, graph = _graphs.get(objective, (None, None))
    if structure is None or graph is None or known != conditions(graph):
        graph = trace()
        _graphs[objective] = conditions(graph), graph
    return graph


def _structure(network: nn.Module) -> Hashable | None:
    """All that the network holds but its weights' values. None if it holds what could change unseen."""
    found: list[Hashable] = []
    for module in network.modules():
        own = {name: value for name, value in vars(module).items() if name not in _MODULE_FIELDS}
        items = (item for value in own.values() for item in (value if type(value) is tuple else [value]))
        if not _PLAIN.issuperset(map(type, items)):
            return None
        parts = (*module._modules.items(), *module._parameters.items(), *module._buffers.items())
        found += type(module), *own.items(), *((name, id(part)) for name, part in parts)
        found += (weight.shape for weight in module._parameters.values() if weight is not None)
    return tuple(found)
