"""The life of a request: a list of phases, which it passes in order until one has answered it."""

from collections.abc import Awaitable, Callable, Sequence

from gateway.pipeline.job import Job

# A phase that has nothing to wait for returns None. One that refuses the request raises GatewayError.
Phase = Callable[[Job], Awaitable[None] | None]


class Pipeline:
    def __init__(self, phases: Sequence[Phase]) -> None:
        self._phases = phases

    async def run(self, job: Job) -> bytes:
        """The JSON response, or nothing once a stream has been sent."""
        for phase in self._phases:
            if waiting := phase(job):
                await waiting
            if job.response is not None:
                return job.response
        raise RuntimeError("no phase answered the request")


def when(applies: Callable[[Job], bool], phase: Phase) -> Phase:
    return lambda job: phase(job) if applies(job) else None
