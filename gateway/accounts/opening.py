"""From the config's `state` to a book. Nothing is opened or connected to until it is first used."""

from pathlib import Path

from pydantic import SecretStr

from gateway.accounts.book import Book, default_folder
from gateway.accounts.sqlite import SqliteBook
from gateway.config.fields import StatePlace


def book_at(state: StatePlace | None) -> Book | None:
    if isinstance(state, SecretStr):
        from gateway.accounts.valkey import ValkeyBook  # its client is large, and one machine does without

        return ValkeyBook(state.get_secret_value())
    return SqliteBook(state or default_folder()) if isinstance(state, Path | None) else None
