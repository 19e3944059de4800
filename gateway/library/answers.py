"""What llama.cpp's estimator and templates have said, kept on disk because asking takes seconds."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import orjson

FORMAT = 1  # see docs/reference/storage.md. An answer in another format is asked for again
MAX_ANSWERS = 8192


class ProbeCache:
    """Keeps on disk what llama.cpp's programs answered. It may be shared, or read-only at a cost in time."""

    def __init__(self, folder: Path, about: str = "") -> None:
        self.folder, self._about = folder, about  # with which each question begins

    def get(self, question: str) -> str | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            stored = orjson.loads(self._file(question).read_bytes())
            if stored["format"] == FORMAT and isinstance(stored["answer"], str):
                return stored["answer"]
        return None

    def put(self, question: str, answer: str) -> None:
        file = self._file(question)
        draft = file.with_suffix(f".{os.getpid()}")
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(orjson.dumps({"format": FORMAT, "answer": answer}))
            draft.replace(file)
            if len(files := list(self.folder.iterdir())) > MAX_ANSWERS:
                for old in sorted(files, key=os.path.getmtime)[: MAX_ANSWERS // 4]:
                    old.unlink()

    def _file(self, question: str) -> Path:
        return self.folder / f"{hashlib.sha256(os.fsencode(self._about + question)).hexdigest()[:32]}.json"
