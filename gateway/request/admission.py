"""The phases that find a request's model, read it, and decide whether it may be served."""

from dataclasses import replace
from functools import partial

from gateway.checks.parameters import check_parameters, refuse_extra_params
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.base import Generative, Reading
from gateway.dialects.fields import optional
from gateway.fleet.base import Fleet
from gateway.request import presets
from gateway.request.leasing.failover import Failover
from gateway.request.job import Job
from gateway.request.edits import Given
from gateway.request.edits import adaptations
from gateway.request.edits import prepare
from gateway.fleet.prefix import marks
from gateway.checks.checker import Checker
from gateway.checks.grammars import Target
from gateway.wire.headers import header_list

_TRIGGERS = frozenset({"grammar_triggers", "grammar_lazy", "preserved_tokens"})


async def resolve(fleet: Fleet, failover: Failover, job: Job) -> None:
    request = job.request
    job.offer = await fleet.resolve(optional(request.body, "model", str), request.dialect.kind, job.allowed)
    job.model = job.offer.base or job.offer
    job.observation.resolved(job.offer.name)
    failover.admit(job)


def read(job: Job) -> None:
    dialect, body = job.request.dialect, job.request.body | {"model": job.model.name}
    own, base = job.offer.settings, job.model.settings
    if isinstance(dialect, Generative) or dialect.templated:
        if defaults := base.defaults | own.defaults:
            body = presets.with_defaults(body, defaults, dialect.templated)
        if overrides := base.overrides | own.overrides:
            body = presets.with_overrides(body, overrides, dialect.templated)
    if isinstance(dialect, Generative):
        body = check_parameters(body, all_of_them=job.model.settings.checked)
    job.reading = dialect.read(body)
    job.prefix = marks(job.reading.parts, job.owner)


def refuse_closed(job: Job) -> None:
    reading, opened = job.reading, job.settings.open
    if (
        reading.media
        and "media_urls" not in opened
        and not all(url.startswith("data:") for url in reading.media)
    ):
        raise invalid("media must be sent inline as a `data:` URL; the gateway fetches nothing", "messages")
    if reading.body.get("lora") and "lora" not in opened:
        raise GatewayError(Code.FORBIDDEN, "`lora` is closed; add it to `open` in the config", param="lora")
    refuse_extra_params(reading.body)


def is_constrained(job: Job) -> bool:
    found = job.reading.constraints
    return job.model.settings.checked and bool(
        found.tools or found or not _TRIGGERS.isdisjoint(job.reading.body)
    )


async def check_constraints(failover: Failover, checker: Checker, job: Job) -> None:
    model, body, found = job.model, job.reading.body, job.reading.constraints
    if not model.identity and (found.grammar or not _TRIGGERS.isdisjoint(body)):
        await failover.wait_for_replica(job)  # a remote server's build is known only once it has answered
    target = Target(model.identity, model.library, model.n_vocab, partial(failover.ask, job))
    await admit_constraints(checker, job, target)


async def admit_constraints(checker: Checker, job: Job, target: Target) -> None:
    body, target = job.reading.body, replace(target, owner=job.owner)
    contract = await checker.admit(body, job.reading.constraints, target, job.settings.limits.constraint)
    if isinstance(job.request.dialect, Generative):
        contract = await checker.ban_hidden_tokens(contract, body)
    if relaxed := contract.relaxed:
        job.headers["X-Gateway-Relaxed"] = header_list(relaxed)
    job.contract = contract


def prepare_body(job: Job) -> None:
    given = _given(job, job.reading)
    job.body = prepare(given)
    edited = job.body.get("messages") is not job.reading.body.get("messages")
    if edited and (changes := adaptations(given)):
        job.headers["X-Gateway-Adapted"] = header_list(changes)


def prepared(job: Job, reading: Reading) -> Json:
    return prepare(_given(job, reading))


def _given(job: Job, reading: Reading) -> Given:
    return Given(job.request, reading, job.model.settings, job.capabilities, job.contract)


def keep_body(job: Job) -> None:
    """For a backend that prepares requests itself."""
    job.body = job.reading.body
