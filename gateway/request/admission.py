"""Makes a `Request` an `Admitted` one: finds its model, reads it, and decides whether it may be served."""

from dataclasses import replace
from functools import partial

from gateway.checks.checker import Checker
from gateway.checks.contract import Contract
from gateway.checks.grammars import GrammarTarget
from gateway.checks.parameters import check_parameters, refuse_extra_params
from gateway.config import flags
from gateway.core.errors import Code, GatewayError, invalid
from gateway.dialects.base import Generative, Reading
from gateway.dialects.fields import optional
from gateway.fleet.base import Fleet, Model
from gateway.fleet.prefix import marks
from gateway.promptcache.spec import SAVE_PATH
from gateway.request import presets
from gateway.request.leasing.failover import Failover
from gateway.request.openai import bodies
from gateway.request.stages import Admitted, Request
from gateway.wire.headers import header_list

_TRIGGERS = frozenset({"grammar_triggers", "grammar_lazy", "preserved_tokens"})


async def resolve(fleet: Fleet, failover: Failover, request: Request) -> Admitted:
    """Its constraints are not checked yet."""
    offer = await fleet.resolve(optional(request.asked, "model", str), request.dialect.kind, request.allowed)
    request.observation.resolved(offer.name)
    reading = _read(request, offer)
    admitted = request.becoming(
        Admitted,
        offer=offer,
        model=offer.base or offer,
        reading=reading,
        prefix=marks(reading.parts, request.owner),
        contract=None,
        unfit=frozenset(),
    )
    failover.admit(admitted)
    return admitted


def refuse_closed(request: Admitted) -> None:
    """Refuses what the config has not opened, or the model's server could not honour."""
    reading, opened, model = request.reading, request.settings.open, request.model.settings
    if "media_urls" not in opened and not all(url.startswith("data:") for url in reading.media):
        raise invalid("media must be sent inline as a `data:` URL; the gateway fetches nothing", "messages")
    if reading.body.get("lora") and "lora" not in opened:
        raise GatewayError(Code.FORBIDDEN, "`lora` is closed; add it to `open` in the config", param="lora")
    refuse_extra_params(reading.body)
    if model.api == "openai":
        bodies.name_ignored(request, bodies.check(request))
    # Without a folder of the model's own, it would reach into the prompt cache's.
    moves_slot = request.dialect.api == "slots" and request.dialect.method == "POST"
    if moves_slot and not (model.urls or flags.has(model.args, [SAVE_PATH])):
        raise GatewayError(Code.UNSUPPORTED_BY_BACKEND, f"this needs {SAVE_PATH} in the model's `args`")


async def check_constraints(failover: Failover, checker: Checker, request: Admitted) -> Admitted:
    model, reading, found = request.model, request.reading, request.reading.constraints
    triggered = not _TRIGGERS.isdisjoint(reading.body)
    if not (model.settings.checked and (found.tools or found or triggered)):
        return request
    if model.settings.api == "openai" and found.grammar:  # only /grammar comes this far with one
        raise bodies.unsupported(request.offer.name, "a grammar")
    if not model.identity and (found.grammar or triggered):
        await failover.wait_for_replica(request)  # a remote server's build is known only once it has answered
    target = GrammarTarget(model.identity, model.library, model.n_vocab, partial(failover.ask, request))
    return replace(request, contract=await contract_for(checker, request, reading, target))


async def contract_for(
    checker: Checker, request: Request, reading: Reading, target: GrammarTarget
) -> Contract:
    target, limit = replace(target, owner=request.owner), request.settings.limits.constraint
    contract = await checker.admit(reading.body, reading.constraints, target, limit)
    if isinstance(request.dialect, Generative):
        contract = await checker.ban_hidden_tokens(contract, reading.body)
    if relaxed := contract.relaxed:
        request.reply.headers["X-Gateway-Relaxed"] = header_list(relaxed)
    return contract


def _read(request: Request, offer: Model) -> Reading:
    model, dialect = offer.base or offer, request.dialect
    body, own, base = request.asked | {"model": model.name}, offer.settings, model.settings
    if isinstance(dialect, Generative) or dialect.templated:
        if defaults := base.defaults | own.defaults:
            body = presets.with_defaults(body, defaults, dialect.templated)
        if overrides := base.overrides | own.overrides:
            body = presets.with_overrides(body, overrides, dialect.templated)
    if isinstance(dialect, Generative):
        body = check_parameters(body, all_of_them=base.checked)
    return dialect.read(body)
