"""The life of a request, phase by phase.

resolve model -> check constraints -> wait for the model -> count tokens -> lease -> forward -> verify
"""

import math
from functools import partial

import orjson

from gateway.checks.parameters import check_parameters
from gateway.config import flags
from gateway.config.settings import Settings
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import Props
from gateway.core.types import Json
from gateway.dialects.base import Generative, Reading
from gateway.dialects.fields import optional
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
from gateway.wire.headers import header_list


class Pipeline:
    def __init__(self, settings: Settings, fleet: Fleet, judge: Judge, metrics: Metrics) -> None:
        self._settings, self.fleet, self.judge, self._metrics = settings, fleet, judge, metrics
        self._attempts = Attempts(fleet, metrics, settings)
        self._ledger = Ledger()
        metrics.quarantined.set_function(lambda: self._attempts.suspects.quarantined)

    def configure(self, settings: Settings) -> None:
        self._settings = self._attempts.settings = settings

    async def run(self, job: Job) -> bytes | None:
        """The JSON response, or None once a stream has been sent. Raises GatewayError."""
        model = await self.resolve(job)
        if isinstance(job.dialect, Generative):
            check_parameters(job.body, all_of_them=model.settings.checked and self.fleet.judges)
            _adopt_defaults(job.dialect, job.body, model.settings.args)
        reading = job.dialect.read(job.body)
        if not self.fleet.judges:
            return await self._forward(job, reading, self._ask(job, reading, marks(reading.parts)), None)
        self._refuse_closed(job.body, reading)
        promise = await self.check_constraints(job, model, reading)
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
        model = await self.fleet.resolve(optional(job.body, "model", str), job.dialect.kind, job.allowed)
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

    async def check_constraints(self, job: Job, model: Model | None, reading: Reading) -> Promise | None:
        """None if there is nothing to check. Only a schema can do without a model."""
        found, body = reading.constraints, job.body
        triggers = "grammar_triggers" in body or "grammar_lazy" in body or "preserved_tokens" in body
        if not (triggers or found.tools or found) or (model and not model.settings.checked):
            return None
        if model and not model.identity and (found.grammar or triggers):
            await self._wait_for_model(job)  # a remote server's build is known only once it has answered
        build = (model.identity, model.library, model.n_vocab) if model else ("", None, None)
        target = Target(*build, partial(self._attempts.ask, job))
        promise = await self.judge.admit(body, found, target, self._settings.limits.constraint)
        if relaxed := promise.relaxed:
            job.headers["X-Gateway-Relaxed"] = header_list(relaxed)
        return promise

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
        if isinstance(dialect, Generative) and (self.fleet.judges or job.send):
            generation = Generation(job, reading, ask, self._attempts, self._metrics)
            return await generation.run(self.judge if self.fleet.judges else None, promise)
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
