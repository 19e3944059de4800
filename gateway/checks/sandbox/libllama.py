"""The grammar checks that run in the sandbox, next to the backend's own libllama.

The library can crash or spin on its input. Never call these in the gateway's own process.
"""

import ctypes
import resource
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import psutil

from gateway.checks.gbnf.hazards import Questions, Vocabulary
from gateway.checks.gbnf.model import unsafe
from gateway.checks.gbnf.review import Approval, as_probe, review, with_token_ids

SENTINEL = "~Qz~"  # what a probe must produce, and what no model says unprompted
_MAX_SECONDS = 2  # of CPU time; the backend spends as long on every request, with all its slots waiting


def admit(text: str, library: Path | None, vocabulary: Vocabulary, answered: bool) -> Approval | Questions:
    """Our analysis, and then the library's verdict on the text that the backend will get."""
    approval = review(text, vocabulary, answered=answered)
    if isinstance(approval, Questions):
        return approval
    final = approval.rewritten or with_token_ids(text, vocabulary)
    if library is None:
        return replace(approval, probe=as_probe(final, SENTINEL))
    _load(library)
    started = time.process_time()
    if not accepts(library, final):
        raise approval.if_rejected
    if time.process_time() - started > _MAX_SECONDS:
        raise unsafe(text, "root", 0, f"llama.cpp needs over {_MAX_SECONDS} s to load it. Make it smaller.")
    return approval


def accepts(library: Path, text: str) -> bool:
    """The library's own verdict. It needs no model, as long as tokens are given by id."""
    llama = _load(library)
    sampler = llama.llama_sampler_init_grammar(None, text.encode(), b"root")
    if sampler:
        llama.llama_sampler_free(sampler)
    return bool(sampler)


@cache
def _load(library: Path) -> ctypes.CDLL:
    # A GPU build maps gigabytes of code that it never touches here. That is not charged to the memory cap.
    cap, hard = resource.getrlimit(resource.RLIMIT_AS)
    before = psutil.Process().memory_info().vms
    resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
    try:
        llama = ctypes.CDLL(str(library))
    finally:
        if cap != hard:
            cap += max(psutil.Process().memory_info().vms - before, 0)
            resource.setrlimit(resource.RLIMIT_AS, (cap if hard < 0 else min(cap, hard), hard))
    llama.llama_sampler_init_grammar.argtypes = [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_char_p]
    llama.llama_sampler_init_grammar.restype = ctypes.c_void_p
    llama.llama_sampler_free.argtypes = [ctypes.c_void_p]
    llama.llama_sampler_free.restype = None
    return llama
