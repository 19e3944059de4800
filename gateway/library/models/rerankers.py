"""Provides the file to load in place of a BERT reranker, which llama.cpp would score wrongly as it is."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from gateway.core.errors import GatewayError
from gateway.core.model import Kind, ModelFile
from gateway.library.disk import name_for
from gateway.library.failure import unavailable
from gateway.library.job import worker_in
from gateway.library.models.container import read_container

FORMAT = 1  # docs/reference/storage.md describes it


@asynccontextmanager
async def loadable(model: ModelFile, copies: Path) -> AsyncIterator[Path]:
    """The model's own file, or a copy with token types. If `copies` is read-only, that is a temporary one."""
    if not await asyncio.to_thread(_has_token_types, model):
        yield model.path
        return
    copy = None
    with suppress(OSError, GatewayError):
        copy = await _copy(model, copies)
    with tempfile.TemporaryDirectory() as spare:
        yield copy or await _copy(model, Path(spare))


def _has_token_types(model: ModelFile) -> bool:
    if (model.card.kind, model.card.architecture) != (Kind.RERANK, "bert"):
        return False
    found = read_container(model.path)
    types = found.tensors.get("token_types.weight", 0) // max(model.card.embedding_length, 1)
    if types < 2 or found.keys.get("tokenizer.ggml.model") != "bert":  # XLM-RoBERTa has one type
        return False
    if "cls.weight" not in found.tensors:
        raise unavailable(
            f"{model.path} lacks BERT's pooler, which llama.cpp's converter drops, so its scores would be "
            "wrong. Name the original repository as hf:owner/repo, and the gateway converts it."
        )
    return True


def folder_of(path: Path, copies: Path) -> Path:
    return copies / name_for(path)


async def _copy(model: ModelFile, copies: Path) -> Path:
    folder = folder_of(model.path, copies)
    if not (target := folder / f"{FORMAT}-{name_for(model.identity)}.gguf").exists():
        async with worker_in(folder / ".lock", folder / ".partial", None) as worker:
            if not target.exists():
                for outdated in folder.glob("*.gguf"):
                    outdated.unlink()
                await worker.run("models.convert.token_types:write_typed", source=model.path, target=target)
    return target
