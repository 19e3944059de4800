"""Whether a model that is not on offer yet would fit, judged by its header alone."""

import tempfile
from pathlib import Path

from gateway.config.models import ModelSettings
from gateway.config.units import format_size
from gateway.core.errors import GatewayError
from gateway.core.types import Json
from gateway.library.disk import free_space
from gateway.library.models.files import fetch_files, gives_template
from gateway.library.models.modelfile import check_usable, with_modelfile
from gateway.library.store import Store
from gateway.node.catalog import Catalog
from gateway.node.scheduling.entities import Deployment
from gateway.node.scheduling.evict import find_room, why_no_room
from gateway.placement.planning import Planner, Recipe


async def preview(catalog: Catalog, store: Store, name: str, model: ModelSettings) -> Json:
    """It is planned on the running gateway's devices, beside its pinned models."""
    free, settings = free_space(store.root), catalog.settings
    with tempfile.TemporaryDirectory() as scratch:
        headers = Store(store.root, scratch=Path(scratch))
        try:
            engine = await store.engine(settings.engine_of(model))
            await fetch_files(headers, model, None, engine)
            modelfile = headers.modelfile(model.source)
            recipes = catalog.recipes() | {name: Recipe(with_modelfile(model, modelfile), engine)}
            planner = Planner(headers, catalog.hardware, settings, exact=True)
            plan, launches = await planner.plan(name, recipes, catalog.running(), {}, False)
            if modelfile:
                check_usable(modelfile, launches[0].model.card, gives_template(model))
        except (GatewayError, OSError) as error:
            unknown: Json = {"download": 0, "memory": {}, "usable": {}, "context": None}
            return {"fits": False, "problem": str(error), "free": free} | unknown
        download, disk = headers.cost(*filter(None, (model.source, model.mmproj)))
    deployment, usable, problem = Deployment(plan, plan.layouts, 0), catalog.usable, None
    if not find_room(deployment, [], usable, None):
        problem = f"It {why_no_room(deployment, [], usable)}"
    elif disk > free:
        problem = f"It needs {format_size(disk)} of disk, and {format_size(free)} are free."
    spills = f"It spills to the CPU, which is slower. {plan.advice}" if launches[0].spilled else None
    return {
        "fits": problem is None,
        "problem": problem or spills,
        "free": free,
        "download": download,
        "memory": plan.layouts[0],
        "usable": {device: usable[device] for device in plan.layouts[0]},
        "context": launches[0].n_ctx,
    }
