"""The phases that hold a request against what its model's replicas can do. Those behind `urls` may differ."""

import asyncio
from collections.abc import Awaitable

from gateway.checks.parameters import biased_tokens, check_token_ids
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.request.leasing.failover import Failover
from gateway.request.job import Job
from gateway.pipeline.pipeline import Phase

STRAGGLER_SECONDS = 3


def wait_for_model(failover: Failover, job: Job) -> Awaitable[None] | None:
    """Only at its first load: later, what it can do is known whether it is loaded or not."""
    return None if job.model.replicas else failover.wait_for_replica(job)


def choose(job: Job) -> None:
    model = job.model
    job.replicas, lacks = {}, {}
    for address, each in model.replicas.items():
        if lack := _lack(job, each):
            lacks[address] = lack
        elif not job.replicas or (each.n_ctx, each.slots) > (job.capabilities.n_ctx, job.capabilities.slots):
            job.replicas[address] = job.capabilities = each
        else:
            job.replicas[address] = each
    if not job.replicas:
        raise next(iter(lacks.values()))
    job.unfit = frozenset(lacks)
    if model.settings.checked:
        for param, ids in job.reading.token_ids.items():
            check_token_ids(ids, job.capabilities.n_vocab, param, job.request.dialect.token_advice)
        if isinstance(job.request.dialect, Generative):
            check_token_ids(biased_tokens(job.reading.body), job.capabilities.n_vocab, "logit_bias")


def patiently(*phases: Phase) -> Phase:
    """Runs phases that may refuse a request. A refusal waits for a replica that is only now coming up."""

    async def run(job: Job) -> None:
        for phase in phases:
            if waiting := phase(job):
                await waiting

    async def run_patiently(job: Job) -> None:
        model, known = job.model, len(job.model.replicas)
        try:
            await run(job)
        except GatewayError:
            if model.loading and len(model.replicas) < len(model.settings.urls):
                await asyncio.wait(model.loading, timeout=STRAGGLER_SECONDS)
            if len(model.replicas) == known:
                raise
            await run(job)

    return run_patiently


def _wants_sampled_probabilities(body: Json) -> bool:
    return bool(body.get("post_sampling_probs") and (body.get("n_probs") or body.get("logprobs")))


def _lack(job: Job, replica: Capabilities) -> GatewayError | None:
    """Why this replica cannot serve the request, whatever its length."""
    dialect, reading, name = job.request.dialect, job.reading, job.model.name
    generates = isinstance(dialect, Generative)
    if generates and reading.constraints.may_call and not replica.habits.takes_tools:
        advice = "send none, or give the model a template with tools (`args: [--chat-template-file, FILE]`)"
        return invalid(f"the chat template of model '{name}' would drop the `tools`; {advice}", "tools")
    if dialect.templated and reading.body.get("continue_final_message"):
        reasons = bool(reading.body["messages"][-1].get("reasoning_content"))
        if not replica.habits.continues(reasons):
            return invalid(f"model '{name}' cannot continue this message", "continue_final_message")
    if reading.media and not replica.vision and any(each.vision for each in job.model.replicas.values()):
        return invalid("this replica takes no images", "messages")
    if generates and replica.speculation and _wants_sampled_probabilities(reading.body):
        advice = f"set `speculate: false` on model '{name}', or ask for the probabilities before sampling"
        return invalid(f"drafted tokens have no `post_sampling_probs`; {advice}", "post_sampling_probs")
    if not (generates and job.model.settings.checked):
        return None
    if (reading.body.get("id_slot") or 0) >= replica.slots:
        return invalid(f"`id_slot` must be below {replica.slots}, the number of slots", "id_slot")
    if reading.slots > replica.slots * len(reading.prompts):
        return invalid(f"`n` must be at most {replica.slots}, the number of slots", "n")
    return None
