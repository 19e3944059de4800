"""Whether an engine makes use of this machine, and what to do if it does not."""

from gateway.core.model import Engine
from gateway.core.status import EngineStatus
from gateway.store.engines.gpu import detect_gpus


async def assess(engine: Engine, lists_gpu: bool) -> EngineStatus:
    """`lists_gpu` is whether its `--list-devices` shows any."""
    unused = not lists_gpu and detect_gpus()
    return EngineStatus(engine.name, advice="it leaves this machine's GPU unused" if unused else None)
