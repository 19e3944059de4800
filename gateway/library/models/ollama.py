"""The source `ollama:`: a model in Ollama's store, or else a copy from its registry in the cache."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gateway.core.model import Engine, OnProgress
from gateway.library.failure import unavailable
from gateway.library.models.ollama_store import Modelfile, OllamaName, OllamaStore


@dataclass(frozen=True, slots=True)
class OllamaModel:
    name: OllamaName
    own: OllamaStore
    projector: bool

    @classmethod
    def open(cls, source: str, home: Path, projector: bool, scratch: Path | None) -> Self:
        return cls(
            OllamaName.parse(source.strip().partition(":")[2]), OllamaStore(home / "ollama"), projector
        )

    def modelfile(self) -> Modelfile | None:
        return OllamaStore.usual().read(self.name) or self.own.read(self.name)

    def find(self) -> Path | None:
        found = self.modelfile()
        return (found.projector if self.projector else found.weights) if found else None

    def own_projector(self) -> Path | None:
        found = self.modelfile()
        return found.projector if found else None

    async def fetch(self, report: OnProgress | None, with_projector: bool, engine: Engine | None) -> Path:
        if found := self.find():
            return found
        raise unavailable(f"{self.name} has no GGUF in {OllamaStore.usual().folder}.")
