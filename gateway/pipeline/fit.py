"""Whether a request fits the backend that is to serve it: its features, vocabulary, slots and context."""

from dataclasses import replace

import orjson

from gateway.checks.context import overflow
from gateway.checks.parameters import biased_tokens, check_token_ids
from gateway.core.errors import Code, GatewayError, invalid
from gateway.core.model import Props
from gateway.dialects.base import AskBackend, Generative, Reading
from gateway.dialects.constraints import conflict
from gateway.fleet.base import Model
from gateway.pipeline.job import Job
from gateway.policy.prefix import marks
from gateway.preflight.context import Ledger, Measure


class Fit:
    def __init__(
        self, job: Job, model: Model, reading: Reading, props: Props, ledger: Ledger, ask: AskBackend
    ) -> None:
        self._job, self._model, self._reading, self._props, self._ledger = job, model, reading, props, ledger
        self._measure = Measure(model.name, job.dialect, props, ask)
        self._generates = isinstance(job.dialect, Generative)
        self.prefix = marks(reading.parts)

    def check_features(self) -> None:
        body, reading, props = self._job.body, self._reading, self._props
        several = self._generates and reading.slots > 1
        if props.legacy and (need := self._job.dialect.needs or (several and "several choices")):
            message = f"model '{self._model.name}' runs on a llama.cpp build without {need}"
            raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, f"{message}; use build 9222 or later")
        if props.legacy and body.get("max_completion_tokens") is not None:
            body["max_tokens"] = body["max_completion_tokens"]  # which it would overlook
        if props.loses_parts and self._job.dialect.needs_parts:
            message = f"the chat template of model '{self._model.name}' would lose this API's input"
            advice = "use /v1/chat/completions, or mend the template as docs/clients.md says"
            raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, f"{message}; {advice}")
        if not self._model.settings.checked:
            return
        for param, ids in reading.token_ids.items():
            check_token_ids(ids, props.n_vocab, param)
        if self._generates:
            check_token_ids(biased_tokens(body), props.n_vocab, "logit_bias")
            if (body.get("id_slot") or 0) >= props.slots:
                raise invalid(f"`id_slot` must be below {props.slots}, the number of slots", "id_slot")
            if reading.slots > props.slots * len(reading.prompts):
                raise invalid(f"`n` must be at most {props.slots}, the number of slots", "n")

    async def check_length(self) -> int:
        """A bound of the prompt's tokens, once it fits. Raises `context_length_exceeded`."""
        if self._reading.media:
            return self._measure.most
        known = self._ledger.bound(self._model.identity, self.prefix)
        try:
            return sum([await self._measure.check(prompt, known) for prompt in self._reading.prompts])
        except GatewayError as error:
            truncates = self._model.settings.overflow == "truncate"
            if (
                error.code is Code.CONTEXT_LENGTH_EXCEEDED
                and truncates
                and (tokens := await self._truncate())
            ):
                return tokens
            raise

    def reworded(self, error: GatewayError) -> GatewayError:
        """The backend's own refusal in our words. For media, or a hidden limit, it is all there is."""
        if (
            self._reading.prefill
            and self._reading.constraints.output
            and "initialize samplers" in error.message
        ):
            return conflict("a schema", "a prefill that does not begin an answer that it allows", "messages")
        if not error.details.get("untranslated"):
            return error
        props, most, n_ctx = self._props, self._measure.most, error.details["n_ctx"]
        if n_ctx and n_ctx < props.n_ctx:
            props, most = replace(props, n_ctx=n_ctx), most - props.n_ctx + n_ctx
            if not self._generates and len(self._model.settings.urls) == 1:
                self._model.props = props  # its physical batch, so the next such input is refused ahead
        longest = max(self._reading.prompts, key=lambda prompt: prompt.size, default=None)
        param = longest.param if longest else "prompt"
        return overflow(self._model.name, param, error.details["n_prompt_tokens"], props, most)

    def remember(self) -> None:
        """Notes what a chat really took, which bounds its next turn."""
        usage, reading = self._job.record.usage, self._reading
        if usage and reading.prompts and reading.prompts[0].templated and not reading.media:
            self._ledger.note(self._model.identity, self.prefix, usage.prompt)

    async def _truncate(self) -> int | None:
        job, dialect, most = self._job, self._job.dialect, self._measure.most
        if not isinstance(dialect, Generative):
            return None
        turns = await self._measure.turns_to_drop(
            job.body, min(dialect.max_tokens(job.body) or most, most // 4)
        )
        shorter = dialect.shortened(job.body, turns) if turns else None
        if shorter is None:
            return None
        job.body |= shorter
        job.headers["X-Gateway-Truncated-Turns"] = str(turns)
        # A copy is read, because reading moves constraints, and those in the body have been admitted.
        again = dialect.read(orjson.loads(orjson.dumps(shorter)))
        self.prefix = marks(again.parts)
        return await self._measure.check(again.prompts[0])
