"""Whether an engine makes use of this machine, and what to do if it does not."""

from collections.abc import Collection
from contextlib import suppress

from gateway.core.model import Engine, EngineChoice
from gateway.core.status import EngineStatus
from gateway.library.engines import probe
from gateway.library.engines.cpu import vector_instructions
from gateway.library.engines.gpu import Gpu, cuda_compiler, detect_gpus

_NOT_INSTRUCTIONS = {"LLAMAFILE", "OPENMP", "REPACK", "ACCELERATE", "KLEIDIAI", "CPU_HBM"}
_WORTH_A_BUILD = ("AVX2", "AVX512", "DOTPROD")


async def assess(engine: Engine, lists_gpu: bool, choice: EngineChoice = None) -> EngineStatus:
    """`lists_gpu` is whether `--list-devices` shows any; `choice` is the config's. Never raises."""
    features, _ = await probe.ask_library(engine)
    gpus: Collection[Gpu] = ()
    with suppress(OSError):
        gpus = detect_gpus()
    # An engine that cannot be asked is not accused.
    unused = [each for each in vector_instructions() if features and each not in features]
    advice = advise(unused, gpus, lists_gpu, toolkit=cuda_compiler() is not None)
    own = "/" in engine.name
    if advice and (own or choice):
        advice += f", and take `{'llama_server' if own else 'llama_build'}` out of the config"
    kernels = tuple(each for each in features if each not in _NOT_INSTRUCTIONS)
    return EngineStatus(engine.name, kernels, advice)


def advise(unused: Collection[str], gpus: Collection[Gpu], lists_gpu: bool, *, toolkit: bool) -> str | None:
    idle = []
    if missed := [each for each in _WORTH_A_BUILD if each in unused]:
        idle.append(f"CPU's {' and '.join(missed)}")
    if gpus and not lists_gpu:
        idle.append(f"{' and '.join(sorted(gpus))} GPU")
    if not idle:
        return None
    # A build would lose a GPU for which there is no toolkit, and a release brings its own.
    compiles = (toolkit and Gpu.NVIDIA in gpus) or (not lists_gpu and set(gpus) <= {Gpu.INTEL} and missed)
    cure = f"run `llama-gateway engine {'build' if compiles else 'install'}`"
    if gpus and not lists_gpu:
        cure = f"with the GPU's driver installed, {cure}"
    return f"it leaves this machine's {' and its '.join(idle)} unused; {cure}"
