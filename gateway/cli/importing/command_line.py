"""Turns the command line of a llama-server, bare or in a container, into the keys of a model."""

import re
import shlex
import shutil
from functools import partial
from itertools import pairwise
from pathlib import Path

from gateway.cli.importing.draft import Draft
from gateway.config import flags
from gateway.core.types import Json

LONGEST = 2**14  # characters; splitting and checking a command take time by the square of its length
_PROGRAM = re.compile(r"(.*/)?(llama[-_]server[\w.-]*|server)")
_IMAGE = re.compile(r"[\w./-]{0,200}llama[.-]?cpp[\w./-]{0,200}[:@][\w.:-]+")
_PATH, _REPOSITORY, _FILE = ("-m", "--model"), ("-hf", "-hfr", "--hf-repo"), ("-hff", "--hf-file")
_CONTEXT, _SLOTS, _MMPROJ = ("-c", "--ctx-size"), ("-np", "--parallel"), ("-mm", "--mmproj")
_KINDS = {"rerank": ("--rerank", "--reranking"), "embedding": ("--embedding", "--embeddings")}
# The flags that become keys, or that the gateway sets by itself, with the number of their values.
_TAKEN = dict.fromkeys(("--host", "--port", *_PATH, *_REPOSITORY, *_FILE, *_CONTEXT, *_SLOTS, *_MMPROJ), 1)
_TAKEN |= dict.fromkeys(("--jinja", "--slots", *flags.SHARED_KV, *_KINDS["rerank"], *_KINDS["embedding"]), 0)
_UNWANTED = re.compile(r"-a|-hft|--(alias|api-.*|ssl-.*|hf-token|sleep-idle-seconds|log-disable)")


def add_server(draft: Draft, name: str, command: str, folder: Path) -> bool | None:
    """Whether the model was added; None if the command is not llama-server's. Raises ValueError."""
    if len(command) > LONGEST:
        raise ValueError(f"its command has over {LONGEST} characters")
    words = shlex.split(re.sub(r"(?m)\\[ \t]*$", " ", command))
    contained = bool(words) and Path(words[0]).name in ("docker", "podman")
    starts = (at for at, word in enumerate(words) if (_IMAGE if contained else _PROGRAM).fullmatch(word))
    if (start := next(starts, None)) is None:
        return None
    args, located = words[start + 1 :], partial(_located, folder, words[:start])
    path, repository, file, mmproj = map(partial(flags.value, args), (_PATH, _REPOSITORY, _FILE, _MMPROJ))
    if repository and file:
        repository = f"{repository.partition(':')[0]}:{file}"
    if not (source := f"hf:{repository}" if repository else path and located(path)):
        raise ValueError("its command has no -m or -hf")
    if unknown := re.search(r"\$\{[^}]*\}?", source + (mmproj or "")):
        raise ValueError(f"its path holds {unknown[0]}, which has no value here")
    if not draft.add(name, {"source": source}, mmproj=mmproj and located(mmproj), **_sizes(args)):
        return False
    if start:
        draft.note(f"Not carried over: {words[0]} and its options. For variables, there is `env`.", name)
    given = located(words[start]) if "/" in words[start] else words[start]
    program = None if contained else shutil.which(given)
    draft.extend(name, llama_server=program)
    if not program:
        draft.note(f"It runs on the gateway's own llama.cpp, in place of {words[start]}.", name)
    for flag, *values in flags.grouped(["--slots", *args]):
        if _UNWANTED.fullmatch(flag) or (flag not in ("--host", "--port") and "${" in "".join(values)):
            draft.note(f"Not carried over: {flag}{''.join(f' {x}' for x in values if '${' in x)}.", name)
        elif flag not in _TAKEN:
            # Newer builds demand a value.
            values = values or (["on"] if flag in flags.FLASH_ATTENTION and not program else [])
            draft.extend(name, args=[flag, *(map(located, values) if flag in flags.FILES else values)])
        elif stray := [each.partition("=")[0] for each in values[_TAKEN[flag] :]]:
            draft.note(f"Not carried over: {' '.join(stray)}.", name)
    return True


def _located(folder: Path, launcher: list[str], file: str) -> str:
    """The file outside any container, wherever the new config will be saved."""
    volumes = [value.split(":") for flag, value in pairwise(launcher) if flag in ("-v", "--volume")]
    for outside, inside, *_ in sorted((v for v in volumes if v[1:]), key=lambda v: -len(v[1])):
        if Path(file).is_relative_to(inside):
            return _located(folder, [], str(outside / Path(file).relative_to(inside)))
    return file if file.startswith("~") else str(folder / file)


def _sizes(args: list[str]) -> Json:
    """llama-server divides --ctx-size among its slots, unless they share it, as they do by default."""
    total, slots = flags.number(args, _CONTEXT), flags.number(args, _SLOTS)
    kind = next((each for each in _KINDS if flags.has(args, _KINDS[each])), None)
    shared = flags.has(args, flags.SHARED_KV) or not (slots or flags.has(args, flags.SEPARATE_KV))
    context = (total or 0) // (1 if shared else slots or 1) or None
    pooled = True if context and shared and not kind else None
    return {"kind": kind, "context": context, "slots": slots, "shared_kv": pooled}
