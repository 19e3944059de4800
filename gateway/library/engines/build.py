"""Compiles llama.cpp for this machine. The work is kept until it succeeds, so a second run resumes it."""

import asyncio
import hashlib
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, STDOUT

import psutil

from gateway.core.model import OnProgress, Progress
from gateway.library import conda
from gateway.library.disk import discard
from gateway.library.engines.cpu import vector_instructions
from gateway.library.engines.gpu import Gpu, cuda_compiler, detect_gpus
from gateway.library.engines.inventory import PINNED, Inventory, Receipt
from gateway.library.failure import unavailable, writing_to
from gateway.library.job import ask, worker_in

_TARGETS = ("llama-server", "llama-fit-params", "llama-quantize")
_ON = (
    "BUILD_SHARED_LIBS",
    "GGML_NATIVE",
    "CMAKE_BUILD_WITH_INSTALL_RPATH",
    "CMAKE_INSTALL_RPATH_USE_LINK_PATH",
)
_OFF = (
    *("LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_APP", "LLAMA_USE_PREBUILT_UI"),
    *("LLAMA_OPENSSL", "LLAMA_CURL", "LLAMA_ALL_WARNINGS"),
)
_BYTES_PER_COMPILER = 3 << 29


async def build(
    inventory: Inventory, what: str | Path, cores: int, memory: int, on_progress: OnProgress | None = None
) -> str:
    """Compiles a tag, a folder, or an archive by path or URL, unless that is done. Returns the name."""
    tag = what if isinstance(what, str) and "://" not in what else ""
    in_place = isinstance(what, Path) and what.is_dir()
    if in_place and not Path(what, "CMakeLists.txt").is_file():
        raise unavailable(f"{what} holds no CMakeLists.txt, so it is not llama.cpp's source.")
    backend, options = _gpu_options()
    recipe = (str(what), options, vector_instructions())
    options += (f"-DGATEWAY_PINNED={'ON' if tag == PINNED else 'OFF'}",)  # for quick.cmake
    key = _digest(recipe, _stamps(what) if isinstance(what, Path) else ())
    if known := inventory.made_from(key):
        return known.name
    # A folder's objects outlive a build, so that the next one compiles only what was edited.
    work = inventory.folder / ".builds" / (_digest(recipe) if in_place else key)[:16]
    source, label = Path(what) if in_place else work / "source", tag or Path(what).name.partition(".tar")[0]
    with writing_to(inventory.folder):
        async with worker_in(work.with_suffix(".lock"), work / "partial", on_progress) as worker:
            if known := inventory.made_from(key):
                return known.name
            if not source.exists():
                origin = {"tag": tag} if tag else {"location": what}
                await worker.run("engines.source:fetch_source", target=source, **origin)
            environment = await _toolchain(inventory.folder / ".tools", on_progress)
            jobs = max(1, min(cores, memory // _BYTES_PER_COMPILER))
            objects = work / "objects"
            objects.mkdir(parents=True, exist_ok=True)
            for command in _commands(source, objects, options, jobs):
                await _run(command, objects, environment, worker.lock, f"compiling {label}", on_progress)
            draft = _collect(source, objects, work / "engine")
            await ask(
                "engines.trial:try_out", server=draft / "bin/llama-server", name=f"The build of {label}"
            )
            tags = (tag,) if tag else ()
            receipt = Receipt(f"{label}-local-{backend}", "source", key, tags, needs=vector_instructions())
            name = inventory.add(draft, receipt).name
            if not in_place:
                discard(work)
    return name


def _gpu_options() -> tuple[str, tuple[str, ...]]:
    """Metal is on by itself."""
    gpus = detect_gpus() - {Gpu.APPLE}
    if Gpu.NVIDIA in gpus and (nvcc := cuda_compiler()):
        return "cuda", ("-DGGML_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}")
    return ("vulkan", ("-DGGML_VULKAN=ON",)) if gpus and shutil.which("glslc") else ("", ())


def _stamps(source: Path) -> list[tuple[str, int, int]]:
    files = [source]
    for folder, folders, names in os.walk(source):
        folders[:] = (each for each in folders if not each.startswith("."))
        files += (Path(folder, name) for name in names)
    return sorted(
        (str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files if each.is_file()
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


async def _toolchain(tools: Path, on_progress: OnProgress | None) -> dict[str, str]:
    """The environment to build in. Tools that the machine lacks come from conda-forge, and stay."""
    environment = dict(os.environ) | {"NINJA_STATUS": "[%f/%t] "}
    missing = [name for name in ("cmake", "ninja") if not shutil.which(name)]
    if missing:
        await conda.install(["cmake", "ninja"], tools / "cmake", on_progress, label="cmake and ninja")
        environment["PATH"] = os.pathsep.join([str(tools / "cmake/bin"), *os.get_exec_path()])
    if not any(map(shutil.which, (*os.environ.get("CXX", "").split()[:1], "c++", "g++", "clang++"))):
        cc, cxx = ("clang", "clang++") if sys.platform == "darwin" else ("gcc", "g++")
        prefix = tools / "compiler"
        await conda.install(
            [cc, f"{cxx.replace('+', 'x')} 14.*"], prefix, on_progress, label="a C++ compiler"
        )
        environment |= {
            "PATH": os.pathsep.join([str(prefix / "bin"), *os.get_exec_path(environment)]),
            "CC": str(prefix / "bin" / cc),
            "CXX": str(prefix / "bin" / cxx),
            "LDFLAGS": f"-Wl,-rpath,{prefix / 'lib'}",  # its C++ library is newer than the system's
        }
    return environment


def _commands(source: Path, objects: Path, options: Sequence[str], jobs: int) -> list[list[str]]:
    configure = ["cmake", "-S", str(source), "-B", str(objects), "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release"]
    configure += [*(f"-D{name}=ON" for name in _ON), *(f"-D{name}=OFF" for name in _OFF), *options]
    configure += [f"-DCMAKE_INSTALL_RPATH={'@loader_path' if sys.platform == 'darwin' else '$ORIGIN'}"]
    configure += [f"-DCMAKE_PROJECT_INCLUDE={Path(__file__).with_name('quick.cmake')}"]
    # cmake has just run. Ninja would run it again for ever over a stray .git, or files from the future.
    return [[*configure, "-DCMAKE_SUPPRESS_REGENERATION=ON"], ["ninja", f"-j{jobs}", *_TARGETS]]


async def _run(
    command: list[str],
    objects: Path,
    environment: Mapping[str, str],
    lock: int,
    label: str,
    on_progress: OnProgress | None,
) -> None:
    program = shutil.which(command[0], path=os.pathsep.join(os.get_exec_path(environment))) or command[0]
    log = objects.with_name("build.log")
    # It shares the lock, so that no successor starts while it outlives us.
    child = await asyncio.create_subprocess_exec(
        program,
        *command[1:],
        cwd=objects,
        env=environment,
        stdin=DEVNULL,
        stdout=PIPE,
        stderr=STDOUT,
        pass_fds=[lock],
        limit=1 << 24,
    )
    assert child.stdout is not None
    try:
        with suppress(psutil.Error):
            psutil.Process(child.pid).nice(10)  # a gateway may be serving meanwhile
        with log.open("wb") as file:
            async for line in child.stdout:
                file.write(line)
                if on_progress and (step := re.match(rb"\[(\d+)/(\d+)\] ", line)):
                    on_progress(Progress(label, int(step[1]), int(step[2]), "step"))
        await child.wait()
    finally:
        if child.returncode is None:
            with suppress(ProcessLookupError):
                child.terminate()  # which ninja passes on to its compilers
            await child.communicate()
    if child.returncode:
        if command[0] == "cmake":
            discard(objects)  # its cache would remember the compiler that failed
        last_lines = "\n".join(line[:300] for line in log.read_text(errors="replace").splitlines()[-15:])
        if "unknown target" in last_lines:
            raise unavailable(f"{last_lines}\nThis source is too old for the gateway, or is not llama.cpp's.")
        raise unavailable(f"{last_lines}\n{command[0]} failed. Its whole output is in {log}.")


def _collect(source: Path, objects: Path, draft: Path) -> Path:
    """With ggml's headers, against which a backend of one's own is compiled."""
    discard(draft)
    shutil.copytree(objects / "bin", draft / "bin", symlinks=True)
    (draft / "include").mkdir()
    for folder in ("ggml/include", "ggml/src", "include"):
        for header in source.glob(f"{folder}/*.h"):
            shutil.copyfile(header, draft / "include" / header.name)
    return draft
