"""Holds a request against what its model's replicas can do. Those behind `urls` may differ."""

from gateway.checks.parameters import biased_tokens, check_token_ids
from gateway.core.capabilities import Capabilities
from gateway.core.errors import GatewayError, invalid
from gateway.core.types import Json
from gateway.dialects.base import Generative
from gateway.request.stages import Admitted


def choose(request: Admitted) -> tuple[dict[str, Capabilities], Capabilities]:
    """The replicas that can serve it, by address, and the widest of them. Raises if there is none."""
    model = request.model
    lacks = {address: _lack(request, each) for address, each in model.replicas.items()}
    if not (fitting := {address: model.replicas[address] for address in lacks if not lacks[address]}):
        raise next(filter(None, lacks.values()))
    widest = max(fitting.values(), key=lambda each: (each.n_ctx, each.slots))
    if model.settings.checked:
        for param, ids in request.reading.token_ids.items():
            check_token_ids(ids, widest.n_vocab, param, request.dialect.token_advice)
        if isinstance(request.dialect, Generative):
            check_token_ids(biased_tokens(request.reading.body), widest.n_vocab, "logit_bias")
    return fitting, widest


def _wants_sampled_probabilities(body: Json) -> bool:
    return bool(body.get("post_sampling_probs") and (body.get("n_probs") or body.get("logprobs")))


def _lack(request: Admitted, replica: Capabilities) -> GatewayError | None:
    """Why this replica cannot serve the request, whatever its length."""
    dialect, reading, name = request.dialect, request.reading, request.model.name
    generates = isinstance(dialect, Generative)
    if generates and reading.constraints.may_call and not replica.traits.takes_tools:
        advice = "send none, or give the model a template with tools (`args: [--chat-template-file, FILE]`)"
        return invalid(f"the chat template of model '{name}' would drop the `tools`; {advice}", "tools")
    if dialect.templated and reading.body.get("continue_final_message"):
        reasons = bool(reading.body["messages"][-1].get("reasoning_content"))
        if not replica.traits.continues(reasons):
            return invalid(f"model '{name}' cannot continue this message", "continue_final_message")
    if reading.media and not replica.vision and any(each.vision for each in request.model.replicas.values()):
        return invalid("this replica takes no images", "messages")
    if generates and replica.speculation and _wants_sampled_probabilities(reading.body):
        advice = f"set `speculate: false` on model '{name}', or ask for the probabilities before sampling"
        return invalid(f"drafted tokens have no `post_sampling_probs`; {advice}", "post_sampling_probs")
    if not (generates and request.model.settings.checked):
        return None
    if (reading.body.get("id_slot") or 0) >= replica.slots:
        return invalid(f"`id_slot` must be below {replica.slots}, the number of slots", "id_slot")
    if reading.slots > replica.slots * len(reading.prompts):
        return invalid(f"`n` must be at most {replica.slots}, the number of slots", "n")
    return None
