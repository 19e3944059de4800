"""What would make a model faster, judged from its status."""

from collections.abc import Iterator

from gateway.core.model import Kind
from gateway.core.status import EngineStatus, ModelStatus, State
from gateway.placement.place import on_gpus

_Q4_BITS = 5  # for each weight of a Q4_K_M, with its scales and the tensors that it keeps finer
_SMALL = 10**9  # parameters. A smaller model is fast anyway, and loses too much at four bits


def slow_engine(name: str, advice: str) -> str:
    return f"Engine {name} is slower than it could be: {advice}."


def speed_advice(model: ModelStatus, engine: EngineStatus | None, cores: int | None) -> list[str]:
    """The likeliest gain comes first. `cores` are those of the model's machine, if they are known."""
    found = [slow_engine(engine.name, engine.advice)] if engine and engine.advice else []
    return list(dict.fromkeys([*found, *_of_placement(model, cores), *_of_file(model)]))


def _of_placement(model: ModelStatus, cores: int | None) -> Iterator[str]:
    for replica in model.replicas:
        if replica.state is not State.READY or replica.all_on_gpu:
            continue
        if replica.spilled:
            yield (
                f"The GPUs have no room for {replica.spilled}, which the CPU runs. "
                "Lower `context`, or take a smaller quantization."
            )
        elif on_gpus(replica.memory):
            yield "Its `args` keep a part of it on the CPU. Without those flags, the GPU gets all that fits."
        if replica.threads and cores and replica.threads < cores:
            yield (
                f"It computes on {replica.threads} of {cores} cores. "
                "Raise `--threads` in its `args`, unless other models need the rest."
            )


def _of_file(model: ModelStatus) -> Iterator[str]:
    if model.kind is not Kind.CHAT or not (card := model.card) or not card.parameters:
        return
    wanted, bits = ("Q4_K_M", _Q4_BITS) if card.parameters >= _SMALL else ("Q8_0", 8.5)
    if (ratio := 8 * card.file_bytes / card.parameters / bits) >= 1.5 and card.quantization != wanted:
        yield (
            f"This {card.quantization} file is about {ratio:.1f} times as large as a {wanted}, which would "
            "write faster at a small cost in quality."
        )
