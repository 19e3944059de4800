"""The last phases, which get the answer from a backend."""

from collections.abc import Awaitable, Callable, Sequence

import orjson

from gateway.core.errors import Code, GatewayError
from gateway.dialects.constraints import conflict
from gateway.fleet.base import Lease
from gateway.request.admission import prepared
from gateway.request.leasing.channel import exchange
from gateway.request.leasing.failover import Failover
from gateway.answer.generation import Generation
from gateway.request.job import Job
from gateway.request.leasing.metering import hear_node
from gateway.request.leasing.retry import Action
from gateway.request.leasing.retry import Failure
from gateway.checks.grammars import Grammars
from gateway.telemetry.observer import Incident

# What is done with an answer between its last token and its ending. None means that there is nothing to do.
Finisher = Callable[[Generation], Awaitable[None] | None]


async def generate(failover: Failover, grammars: Grammars, finishers: Sequence[Finisher], job: Job) -> None:
    failures: list[Failure] = []
    while True:
        generation = Generation(job, failover, grammars)
        try:
            await generation.run(ahead=bool(failures))
            for finisher in finishers:
                if waiting := finisher(generation):
                    await waiting
        except GatewayError as error:
            if error.code is not Code.OUTPUT_VIOLATES_SCHEMA or _would_repeat(generation):
                raise _explained(job, error) from None
            failures.append(Failure.BAD_OUTPUT)
            if failover.after(job, failures) is Action.GIVE_UP:
                raise
            _vary(job)
        else:
            job.response = generation.end()
            return


async def forward(failover: Failover, job: Job) -> None:
    """Sends the request on, and its response back in one piece."""
    dialect, observation = job.request.dialect, job.observation
    body = job.body if job.settings.is_front else dialect.for_backend(job.body)
    payload = orjson.dumps(body) if job.request.payload is None else job.request.payload

    async def work(lease: Lease, action: Action) -> bytes:
        observation.attempted()
        if action is Action.RETRY:
            observation.incident(Incident("retry", "backend"))
        sent = await exchange(job, lease.backend, dialect.method, dialect.target(job.model.name), payload)
        if job.reading.slots and not hear_node(job) and (usage := dialect.reported_usage(sent.body)):
            observation.used(usage)
        return sent.body

    response = await failover.run(job, job.demand, work)
    job.response = dialect.amended(response, job.body)


def _would_repeat(generation: Generation) -> bool:
    """A greedy answer would run out of tokens in the same way."""
    ending = generation.ending
    return ending is None or (generation.job.body.get("temperature") == 0 and all(ending.finishes.values()))


def _vary(job: Job) -> None:
    """For another try at the constraint: narrower schemas, and the next seed."""
    job.contract = job.contract and job.contract.narrowed()
    job.body = prepared(job, job.reading) | {"seed": ((job.body.get("seed") or 0) + 1) % 2**31}
    job.observation.incident(Incident("retry", "output"))


def _explained(job: Job, error: GatewayError) -> GatewayError:
    if job.reading.prefill and job.reading.constraints.output and "initialize samplers" in error.message:
        return conflict("a schema", "a prefill that does not begin an answer that it allows", "messages")
    return error
