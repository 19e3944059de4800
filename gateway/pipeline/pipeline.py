"""The life of a request: a list of phases, which it passes in order until one has answered it."""

from collections.abc import Awaitable, Callable, Sequence

from gateway.core.errors import GatewayError
from gateway.request.job import Job

# A phase that has nothing to wait for returns None. One that refuses the request raises GatewayError.
Phase = Callable[[Job], Awaitable[None] | None]


class Pipeline:
    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases = phases

    async def run(self, job: Job, recover: bool = True) -> bytes:
        """The JSON response, or nothing once a stream has been sent."""
        try:
            for phase in self._phases:
                if waiting := phase(job):
                    await waiting
                if job.response is not None:
                    return job.response
        except GatewayError as error:
            if not recover:
                raise
            return await self.recover(job, error)
        raise RuntimeError("no phase answered the request")

    async def recover(self, job: Job, error: GatewayError) -> bytes:
        """A response in place of an error."""
        raise error


def when(applies: Callable[[Job], bool], phase: Phase) -> Phase:
    return lambda job: phase(job) if applies(job) else None
