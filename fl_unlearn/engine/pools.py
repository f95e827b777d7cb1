"""Small clients' samples joined into shared batches, for a statistic that is a sum over samples."""

from collections.abc import Hashable, Mapping

from fl_unlearn.data.samples import Samples, TensorSource

POOL_SAMPLES = 512


def pooled(clients: Mapping[str, Samples]) -> dict[str, Samples]:
    """The same samples under fewer names. Only tensors of one form are joined."""
    pools: dict[str, list[Samples]] = {}
    filling: dict[Hashable, tuple[str, int]] = {}
    for client, samples in clients.items():
        form = _form(samples.source) if isinstance(samples.source, TensorSource) else client
        name, count = filling.get(form, (client, 0))
        if count + len(samples) > POOL_SAMPLES:
            name, count = client, 0
        filling[form] = name, count + len(samples)
        pools.setdefault(name, []).append(samples)
    return {name: Samples.joined(parts) if len(parts) > 1 else parts[0] for name, parts in pools.items()}


def _form(source: TensorSource) -> Hashable:
    parts = (part for part in (source.x, source.y, source.scale) if part is not None)
    return tuple((part.shape[1:], part.dtype, part.device) for part in parts)
