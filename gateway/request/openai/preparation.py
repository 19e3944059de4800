"""Prepares a request for a server of OpenAI's API, which alone can tell whether a prompt fits."""

from gateway.request.edits import prepared_body
from gateway.request.leasing.failover import Failover
from gateway.request.stages import Admitted, Prepared


async def prepare(failover: Failover, request: Admitted) -> Prepared:
    """It has no `growth`, so it is never paused: the server could not continue it."""
    if not request.model.widest:
        await failover.wait_for_replica(request)
    widest, replicas = request.model.widest, request.model.replicas
    assert widest is not None
    body = prepared_body(request, request.reading, widest)
    return request.becoming(Prepared, replicas=replicas, capabilities=widest, body=body)
