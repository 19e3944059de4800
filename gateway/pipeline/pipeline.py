"""The life of a request, phase by phase.

resolve model -> check constraints -> wait for the model -> count tokens -> lease -> forward -> verify
"""

import math
from functools import partial
from urllib.parse import quote

import orjson

from gateway.checks.parameters import check_parameters
from gateway.config import flags
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import Kind, Props
from gateway.core.types import Json
from gateway.dialects.base import Generative, Reading
from gateway.dialects.fields import optional
from gateway.dialects.lookups import GrammarCheck
from gateway.fleet.base import Fleet, Model
from gateway.pipeline.attempts import Attempts
from gateway.pipeline.fit import Fit
from gateway.pipeline.generation import Generation
from gateway.pipeline.job import Job
from gateway.policy.entities import Ask
from gateway.policy.prefix import Mark, marks
from gateway.preflight.constraints import Judge, Promise
from gateway.preflight.context import Ledger
from gateway.preflight.grammars import Target
from gateway.telemetry.metrics import Metrics
from gateway.upstream.backend import Backend

MAX_HEADER = 1024


class Pipeline:
    def __init__(self, settings: Settings, fleet: Fleet, judge: Judge, metrics: Metrics) -> None:
        self._settings, self._fleet, self._judge, self._metrics = settings, fleet, judge, metrics
        self._attempts = Attempts(fleet, metrics, settings)
        self._ledger = Ledger()
        metrics.quarantined.set_function(lambda: self._attempts.suspects.quarantined)

    def configure(self, settings: Settings) -> None:
        self._settings = self._attempts.settings = settings

    async def run(self, job: Job) -> bytes | None:
        """The JSON response, or None once a stream has been sent. Raises GatewayError."""
        if isinstance(job.dialect, GrammarCheck):
            return await self._check_only(job)
        model = await self.resolve(job)
        if isinstance(job.dialect, Generative):
            check_parameters(job.body, all_of_them=model.settings.checked and self._fleet.judges)
            _adopt_defaults(job.dialect, job.body, model.settings.args)
        reading = job.dialect.read(job.body)
        if not self._fleet.judges:
            return await self._forward(job, reading, self._ask(job, reading, marks(reading.parts)), None)
        self._refuse_closed(job.body, reading)
        promise = await self._check_constraints(job, model, reading)
        props = model.props or await self._wait_for_model(job)
        job.record.n_ctx = props.n_ctx
        fit = Fit(job, model, reading, props, self._ledger, partial(self._attempts.ask, job))
        fit.check_features()
        tokens = await fit.check_length()
        try:
            response = await self._forward(job, reading, self._ask(job, reading, fit.prefix, tokens), promise)
        except GatewayError as error:
            raise fit.reworded(error) from None
        fit.remember()
        return response

    async def resolve(self, job: Job) -> Model:
        model = await self._fleet.resolve(optional(job.body, "model", str), job.dialect.kind, job.allowed)
        job.record.model = job.body["model"] = model.name
        self._attempts.admit(job)
        return model

    def _refuse_closed(self, body: Json, reading: Reading) -> None:
        opened = self._settings.open
        if "media_urls" not in opened and not all(url.startswith("data:") for url in reading.media):
            raise invalid(
                "media must be sent inline as a `data:` URL; the gateway fetches nothing", "messages"
            )
        if body.get("lora") and "lora" not in opened:
            raise GatewayError(
                Code.FORBIDDEN, "`lora` is closed; add it to `open` in the config", param="lora"
            )

    async def _check_constraints(self, job: Job, model: Model, reading: Reading) -> Promise | None:
        found, body = reading.constraints, job.body
        triggers = "grammar_triggers" in body or "grammar_lazy" in body or "preserved_tokens" in body
        if not model.settings.checked or not (found or found.tools or triggers):
            return None
        if not model.identity and (found.grammar or triggers):
            await self._wait_for_model(job)  # a remote server's build is known only once it has answered
        target = Target(model.identity, model.library, model.n_vocab, partial(self._attempts.ask, job))
        promise = await self._judge.admit(body, found, target, self._settings.limits.constraint)
        if relaxed := promise.relaxed:
            job.headers["X-Gateway-Relaxed"] = _header_list(relaxed)
        return promise

    async def _check_only(self, job: Job) -> bytes | None:
        """POST /grammar. With no model named, any chat model judges a grammar, and a schema needs none."""
        body, reading = job.body, job.dialect.read(job.body)
        grammar = reading.constraints.grammar
        if not body.get("model") and not grammar and self._fleet.judges:
            target = Target("", None, None, partial(self._attempts.ask, job))
            limit = self._settings.limits.constraint
            promise: Promise | None = await self._judge.admit(body, reading.constraints, target, limit)
        else:
            body["model"] = body.get("model") or self._any_chat_model(job)
            model = await self.resolve(job)
            if not self._fleet.judges:
                return await self._forward(job, reading, self._ask(job, reading, ()), None)
            promise = await self._check_constraints(job, model, reading)
        report = {
            "valid": True,
            "kind": "grammar" if grammar else "schema",
            "model": job.record.model or None,
        }
        if promise is None:
            return orjson.dumps(report | {"checked": False})
        samples = await self._judge.test_samples(promise, grammar, body["samples"])
        return orjson.dumps(
            report | {"relaxed": promise.relaxed, "schema": body.get("json_schema"), "samples": samples}
        )

    def _any_chat_model(self, job: Job) -> str | None:
        models = self._fleet.status().models
        return next((each.name for each in models if each.kind is Kind.CHAT and job.allowed(each.name)), None)

    async def _wait_for_model(self, job: Job) -> Props:
        async def props(backend: Backend) -> Props:
            return backend.props

        return await self._attempts.run(job, Ask(job.record.arrived, job.record.key, slots=0), props)

    def _ask(self, job: Job, reading: Reading, prefix: tuple[Mark, ...], prompt_tokens: float = 0) -> Ask:
        tokens = prompt_tokens
        if isinstance(job.dialect, Generative):
            tokens = (prompt_tokens + (job.dialect.max_tokens(job.body) or math.inf)) * reading.slots
        return Ask(
            job.record.arrived, job.record.key, reading.slots, tokens, prefix, keep_alive=job.keep_alive
        )

    async def _forward(self, job: Job, reading: Reading, ask: Ask, promise: Promise | None) -> bytes | None:
        dialect = job.dialect
        # A node retries a plain answer freely only if it knows that no client has seen any of it.
        if isinstance(dialect, Generative) and (self._fleet.judges or job.send):
            generation = Generation(job, reading, ask, self._attempts, self._metrics)
            return await generation.run(self._judge if self._fleet.judges else None, promise)
        request = dialect.method, dialect.path, job.raw if job.forward_raw else orjson.dumps(job.body)

        async def work(backend: Backend) -> bytes:
            job.record.attempts += 1
            if job.record.attempts > 1:
                self._metrics.retries.labels(job.record.model, "backend").inc()
            return (await self._attempts.exchange(job, backend, request)).body

        response = await self._attempts.run(job, ask, work)
        if reading.slots:
            job.record.usage = dialect.reported_usage(response)
            job.record.n_ctx = 0  # a sum over inputs is no share of a context
        return dialect.amended(response, job.body)


def _adopt_defaults(dialect: Generative, body: Json, args: tuple[str, ...]) -> None:
    """A limit or a seed in `args` goes into the request, where a resume can see it."""
    if not args:
        return
    if dialect.max_tokens(body) is None and (limit := flags.value(args, flags.MAX_TOKENS) or "").isdecimal():
        body.update(
            {key: int(limit) for key in dialect.limit_keys if key in body or key == dialect.limit_keys[-1]}
        )
    if body.get("seed") is None and (seed := flags.value(args, flags.SEED) or "").isdecimal():
        body["seed"] = int(seed)


def _header_list(items: list[str]) -> str:
    """Users' text, so percent-encoded, and short enough for any proxy."""
    text = ", ".join(quote(item, safe="/#$~") for item in items[:100])
    return text if len(text) <= MAX_HEADER else text[:MAX_HEADER].rpartition(", ")[0] + ", ..."
