"""Ollama's API."""

from gateway.api.call import Route
from gateway.fleet.base import Fleet
from gateway.pipeline.pipeline import Pipeline


def routes(pipeline: Pipeline, fleet: Fleet) -> list[Route]:
    return []
