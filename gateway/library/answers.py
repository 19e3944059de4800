"""What llama.cpp's estimator and templates have answered, kept on disk because asking takes seconds."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

import orjson

FORMAT = 1  # see docs/reference/storage.md. An answer in another format is asked for again
MAX_ANSWERS = 8192


class Answers:
    """Safe to share between processes. A folder that cannot be written only costs the asking."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.home = folder.parent  # of the cache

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
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(orjson.dumps({"format": FORMAT, "answer": answer}))
            draft.replace(file)
            if len(files := list(self._folder.iterdir())) > MAX_ANSWERS:
                for old in sorted(files, key=os.path.getmtime)[: MAX_ANSWERS // 4]:
                    old.unlink()

    def _file(self, question: str) -> Path:
        return self._folder / f"{hashlib.sha256(os.fsencode(question)).hexdigest()[:32]}.json"
