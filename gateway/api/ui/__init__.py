"""The status page."""

from gateway.api.call import Route


def routes() -> list[Route]:
    return []
