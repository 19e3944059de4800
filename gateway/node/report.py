"""The snapshot of a node's pool."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from gateway.config import flags
from gateway.core.status import DeviceStatus, FleetStatus, LoadProgress, ModelStatus, ReplicaStatus, State
from gateway.node.catalog import Catalog
from gateway.node.changes import Change
from gateway.node.entry import Entry
from gateway.node.features import Features, features
from gateway.node.instances import Instance
from gateway.node.scheduling.entities import Replica, reserved
from gateway.node.scheduling.scheduler import Scheduler
from gateway.node.supervisor import Supervisor
from gateway.placement.command import Launch
from gateway.placement.place import HOST
from gateway.placement.tuning import speculation
from gateway.promptcache.cache import PromptCache


def report(catalog: Catalog, scheduler: Scheduler, supervisor: Supervisor, cache: PromptCache) -> FleetStatus:
    models = tuple(
        _model(entry, catalog.changes.get(name), scheduler, supervisor.instances, cache)
        for name, entry in catalog.entries.items()
    )
    # A preloaded model that was evicted, or is restarting, is one load away and does not cost readiness.
    ready = all(
        model.loaded or (model.name in supervisor.been_up and not model.error)
        for model in models
        if catalog.entries[model.name].model.settings.loads_at_start
    )
    taken, hardware = reserved(scheduler.replicas), catalog.hardware
    taken[HOST] += cache.memory.used
    usable, shown = catalog.usable, {*hardware.gpus, *taken, HOST}
    devices = tuple(
        DeviceStatus(name, device.description, device.total, usable[name], taken[name])
        for name, device in sorted(hardware.devices.items(), key=lambda item: item[0] == HOST)
        if name in shown
    )
    used = {model.engine for model in models}
    engines = {each.name: each for each in hardware.engines.values() if each.name in used}
    return FleetStatus("node", ready, models, devices, engines=tuple(engines.values()), saved=cache.report())


def _model(
    entry: Entry,
    change: Change | None,
    scheduler: Scheduler,
    instances: Mapping[Replica, Instance],
    cache: PromptCache,
) -> ModelStatus:
    model, deployment = entry.model, scheduler.deployments.get(entry.model.name)
    leaving = [each for old in scheduler.retired if old.plan.name == model.name for each in old.replicas]
    replicas = [*(deployment.replicas if deployment else ()), *filter(instances.__contains__, leaving)]
    serving = [replica for replica in replicas if replica.state is State.READY]
    error = entry.error or (deployment.error if deployment else None)
    widest, expires_in = model.widest, None
    if deployment and serving and math.isfinite(deployment.keep_alive):
        idle_for = time.monotonic() - deployment.used_at if deployment.idle else 0
        expires_in = max(deployment.keep_alive - idle_for, 0)
    noted = serving and model.settings.api != "openai"  # whose cache is out of our hands
    return ModelStatus(
        name=model.name,
        aliases=model.settings.aliases,
        kind=model.kind,
        loaded=bool(serving),
        context=widest.n_ctx or None if widest else entry.context or model.settings.context,
        slots=sum(replica.capacity.slots for replica in serving),
        busy=sum(replica.busy for replica in replicas),
        queued=len(scheduler.queues.get(model.name, ())),
        replicas=tuple(_replica(replica, instances.get(replica)) for replica in replicas),
        expires_in=expires_in,
        error=error.message if error else None,
        progress=_progress(entry),
        card=replace(entry.card, chat_template="") if entry.card else None,
        **_features(entry)._asdict(),
        pinned=model.settings.pinned,
        spill_after=model.settings.spill_after,
        api=model.settings.api,
        engine=entry.engine.name if entry.engine else None,
        speculation=_speculation(entry.launches[0]) if entry.launches else None,
        speeds=entry.speedometer.speeds,
        cache_note=cache.note_on(instances[serving[0]].backend, not entry.launches) if noted else None,
        changing=bool(change and change.on_trial and (entry is change.old or instances.keys() & replicas)),
        change_error=change.refusal if change else None,
    )


def _speculation(launch: Launch) -> str | None:
    return flags.value(launch.args, ["--spec-type"]) or ",".join(speculation(launch)) or None


def _progress(entry: Entry) -> LoadProgress | None:
    model, step = entry.model, entry.fetching
    if model.loading:
        return LoadProgress("load", "", round(time.monotonic() - model.load_began, 1), model.load_seconds)
    if entry.preparing is None or entry.preparing.done():
        return None
    if step is None:
        return LoadProgress("load", "", 0, 0)
    return LoadProgress("download", step.label, step.done, step.total)


def _features(entry: Entry) -> Features:
    settings = entry.model.settings
    template = entry.card.chat_template if entry.card and entry.template is None else entry.template
    projector = entry.launches[0].projector if entry.launches else settings.mmproj or entry.own_projector
    sees = bool(projector) or flags.has(settings.args, flags.PROJECTOR)
    return features(template, sees, entry.model.replicas.values())


def _replica(replica: Replica, instance: Instance | None) -> ReplicaStatus:
    slots = replica.capacity.slots if replica.state in (State.READY, State.DRAINING) else 0
    holders = Counter[str]()
    for ticket in replica.tickets:
        holders[ticket.demand.key] += ticket.slots
    pid, launch = (instance.pid, instance.launch) if instance else (None, None)
    return ReplicaStatus(
        replica.id,
        replica.state,
        slots,
        replica.busy,
        pid,
        replica.shares,
        replica.restarts,
        dict(+holders),
        launch.spilled if launch else None,
        bool(launch and not launch.computes_on_host),
        instance.threads if instance else None,
    )
