"""Which models use which files of the cache, and so what a removal may free."""

import os
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from pathlib import Path

from gateway.config.fields import scheme_of
from gateway.core.model import name_key
from gateway.library.claims import Uses
from gateway.library.store import Store


class Usage:
    """The cache as it is at one moment. It blocks."""

    def __init__(self, store: Store, uses: Uses) -> None:
        self._store = store
        self._holders: defaultdict[str, set[str]] = defaultdict(set)  # by real path, the sources that need it
        self._users: defaultdict[str, set[str]] = defaultdict(set)  # by source
        for source in {*store.sources(), *chain(*uses.values())}:
            for path in store.files(source):
                self._holders[os.path.realpath(path)].add(name_key(source))
        for user, sources in uses.items():
            for source in sources:
                # A path uses each source that it is a file of.
                around = () if scheme_of(source) else self._holders[os.path.realpath(source)]
                for each in (name_key(source), *around):
                    self._users[each].add(user)

    def users(self, source: str) -> set[str]:
        return self._users[name_key(source)]

    def spare(self, sources: Collection[str], leaving: str | None = None) -> dict[Path, int]:
        """The cache's files that only these sources need, with their bytes, if the user `leaving` went."""
        unused, found = {name_key(each) for each in sources if self.users(each) <= {leaving}}, {}
        for path in filter(self._store.owns, self._store.files(*sources)):
            with suppress(OSError):
                if self._holders[os.path.realpath(path)] <= unused:
                    stat = path.lstat()
                    found[path] = stat.st_size if stat.st_nlink == 1 else 0  # Ollama's store may share it
        return found

    def free(self, sources: Collection[str]) -> int:
        """Returns the bytes freed: none of a cache that is read-only."""
        freed = 0
        for path, size in self.spare(sources).items():
            with suppress(OSError):
                path.unlink()
                freed += size
        return freed
