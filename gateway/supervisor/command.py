"""The command line of a backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gateway.config import flags
from gateway.core.model import Card, Engine, Kind
from gateway.policy.place import HOST


@dataclass(frozen=True, slots=True)
class Launch:
    """Everything that a model's processes depend on. If none of it changes, a reload leaves them alone."""

    name: str
    engine: Engine
    engine_help: str
    file: Path
    projector: Path | None
    card: Card
    context: int
    slots: int
    args: tuple[str, ...]

    @property
    def batch(self) -> int | None:
        """The physical batch, which limits an embedding or rerank input and is reported nowhere."""
        if self.card.kind is Kind.CHAT:
            return None
        given = flags.value(self.args, flags.PHYSICAL_BATCH) or ""
        return min(int(given), self.context) if given.isdigit() else self.context

    def command(self, shares: Mapping[str, int]) -> list[str]:
        words: list[object] = [self.engine.server, "--model", self.file, "--alias", self.name]
        words += ["--ctx-size", self.context * self.slots, "--parallel", self.slots]
        # /slots shows that a quiet backend is at work. Old builds would shift a full context in silence.
        words += ["--slots", "--no-context-shift", "--no-webui"]
        if self.card.kind is Kind.CHAT:
            words.append("--jinja")
        else:
            words.append("--embeddings" if self.card.kind is Kind.EMBEDDING else "--reranking")
            words += ["--batch-size", self.context, "--ubatch-size", self.context]
        if self.projector:
            words += ["--mmproj", self.projector]
        return [str(word) for word in (*words, *self._placement(shares), *self.args)]

    def _placement(self, shares: Mapping[str, int]) -> list[object]:
        words: list[object] = []
        if not flags.has(self.args, flags.DEVICE):
            words += ["--device", "none" if HOST in shares else ",".join(shares)]
            if len(shares) > 1:
                words += ["--tensor-split", ",".join(str(share >> 20) for share in shares.values())]
        if HOST not in shares:
            if not flags.has(self.args, flags.GPU_LAYERS):
                words += ["--n-gpu-layers", 999]
            # Builds new enough to have this flag log their buffer sizes only at level 4.
            if "--no-ui" in self.engine_help:
                words += ["--log-verbosity", 4]
        return words
