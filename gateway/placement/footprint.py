"""A launch's memory, worked out from the model's header. It stands in where llama.cpp cannot be asked."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate

from gateway.config import flags
from gateway.core.model import Layer
from gateway.placement.command import CONTEXT_STEP, Launch
from gateway.placement.place import HOST

_CHAT_BATCH = 512
_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}


def guess(launch: Launch) -> Counter[str]:
    """Bytes on each device, without the draft and the projector. Of `-ot` it knows nothing."""
    shape, total = launch.model.shape, Counter[str]()
    homes = _homes(launch)
    for home, (movable, staying) in zip(homes, _layer_bytes(launch), strict=True):
        total[home] += movable
        total[HOST] += staying
    total[HOST] += shape.input
    logits, work = _compute_bytes(launch)
    for home in set(homes):
        total[home] += max(work, logits if home == homes[-1] else 0)
    return total


def cache_bytes(launch: Launch) -> int:
    return sum(_cache_bytes(launch, layer) for layer in launch.model.shape.layers)


def unused_logits(launch: Launch, outputs: int, compute: Mapping[str, int]) -> Counter[str]:
    """What an estimate of compute buffers holds for logits beyond the `outputs` that a server keeps."""
    (logits, work), home = _compute_bytes(launch), _homes(launch)[-1]
    spare = logits - logits * outputs // _batch(launch)
    return +Counter({home: min(spare, compute.get(home, 0) - work)})


def projector_bytes(launch: Launch) -> Counter[str]:
    """Its weights, and an allowance for its compute buffer. llama.cpp's estimator takes no projector."""
    size = launch.projector_bytes
    return +Counter({launch.projector_gpu or HOST: size + size // 4})


def mtp_bytes(launch: Launch) -> Counter[str]:
    """The weights of an MTP head, and a context of its own. llama.cpp's estimator leaves these out too."""
    shape = launch.model.shape
    if not launch.mtp:
        return Counter()
    widest = max(_cache_bytes(launch, layer) for layer in shape.layers)
    size = sum(layer.weights + widest for layer in shape.layers[-shape.mtp_layers :])
    return Counter({_homes(launch)[-1]: size + sum(_compute_bytes(launch))})


def balance(launch: Launch, rooms: Sequence[int]) -> tuple[int, ...]:
    """How many layers each GPU takes, so that they fill up evenly. Layers differ when experts have left."""
    sizes = [movable for movable, _ in _layer_bytes(launch)][-launch.gpu_layers :]
    sizes[0] += projector_bytes(launch)[launch.gpus[0]]
    sizes[-1] += _compute_bytes(launch)[0]
    filled, rooms = [0, *accumulate(sizes)], [max(room, 1) for room in rooms]
    targets = [filled[-1] * room / sum(rooms) for room in accumulate(rooms)]
    ends = [min((abs(size - target), at) for at, size in enumerate(filled))[1] for target in targets]
    return tuple(end - start for start, end in zip([0, *ends], ends, strict=False))


def _homes(launch: Launch) -> list[str]:
    """The device of each layer and of the output, as llama.cpp deals them out."""
    gpus, count = launch.gpus, launch.gpu_layers
    given = re.findall(r"\d*\.?\d+", flags.value(launch.args, flags.TENSOR_SPLIT) or "")
    parts = [*map(float, given or launch.split)][: len(gpus)]
    if flags.value(launch.args, flags.SPLIT_MODE) == "none":
        parts = [at == (flags.number(launch.args, flags.MAIN_GPU) or 0) for at in range(len(gpus))]
    ends = list(accumulate(parts if any(parts) else [1.0] * len(gpus)))
    dealt = [gpus[sum(end * count <= at * ends[-1] for end in ends)] for at in range(count)]
    return [HOST] * (len(launch.model.shape.layers) + 1 - count) + dealt


def _layer_bytes(launch: Launch) -> list[tuple[int, int]]:
    """For each layer and the output: what goes where the layer goes, and what stays in system memory."""
    args, shape = launch.args, launch.model.shape
    without_experts = flags.number(args, flags.N_CPU_MOE) or launch.cpu_experts
    sizes = []
    for at, layer in enumerate(shape.layers):
        cache = _cache_bytes(launch, layer)
        staying = layer.experts if at < without_experts or flags.has(args, flags.CPU_MOE) else 0
        staying += cache if flags.has(args, flags.HOST_KV) else 0
        sizes.append((layer.weights + cache - staying, staying))
    return [*sizes, (shape.output, 0)]


def _cache_bytes(launch: Launch, layer: Layer) -> int:
    tokens, args = launch.cache, launch.args
    if layer.windowed and not flags.has(args, flags.FULL_WINDOW):
        batches = 1 if launch.shared_kv else launch.slots
        kept = launch.model.shape.window * launch.slots + _batch(launch) * batches
        tokens = min(tokens, -(-kept // CONTEXT_STEP) * CONTEXT_STEP)
    key = _BITS.get(flags.value(args, flags.KEY_TYPE) or "", 16)
    value = _BITS.get(flags.value(args, flags.VALUE_TYPE) or "", 16)
    return int(tokens * (layer.key_width * key + layer.value_width * value) / 8)


def _compute_bytes(launch: Launch) -> tuple[int, int]:
    """Of the logits, and of one layer's work. They take turns in one buffer."""
    card, batch, args = launch.model.card, _batch(launch), launch.args
    # Without flash attention each head has scores.
    scores = launch.model.shape.heads + 1 if flags.value(args, flags.FLASH_ATTENTION) == "off" else 2
    if not card.kv_bytes_per_token:
        return 0, 4 * batch * (16 * card.embedding_length + scores * batch)
    logits = card.n_vocab + card.embedding_length
    return 4 * batch * logits, 4 * batch * (16 * card.embedding_length + scores * launch.context)


def _batch(launch: Launch) -> int:
    return launch.batch or flags.number(launch.args, flags.PHYSICAL_BATCH) or _CHAT_BATCH
