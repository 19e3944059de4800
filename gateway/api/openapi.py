"""The OpenAPI document, made from the route table."""

from collections.abc import Sequence

from aiohttp import web

from gateway.api.call import Call, Gate, Route


def route(routes: Sequence[Route]) -> Route:
    async def document(call: Call) -> web.Response:
        return call.json({"openapi": "3.1.0", "paths": {each.path: {} for each in routes}})

    return Route("GET", "/openapi.json", document, "This API", gate=Gate.OPEN)
