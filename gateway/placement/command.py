"""The command line of a backend."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config import flags
from gateway.core.model import Kind, ModelFile
from gateway.placement.devices import Build

ALL_LAYERS = 999
CONTEXT_STEP = 256  # llama.cpp rounds a cache up to a multiple of this


@dataclass(frozen=True, slots=True)
class Launch:
    """All that one llama-server process is started with: engine, files, flags, context and devices."""

    name: str
    build: Build
    model: ModelFile
    projector: Path | None
    draft: ModelFile | None
    args: tuple[str, ...]
    slots: int
    shared_kv: bool
    projector_bytes: int = 0
    speculate: bool | None = None  # as the config has it
    mtp: bool = False  # its own head drafts tokens
    context: int = 0  # of the shared cache, or of each slot
    gpus: tuple[str, ...] = ()  # as this build names them
    split: tuple[int, ...] = ()  # layers on each of several GPUs, unless `args` say
    # What the gateway moves to the CPU for lack of room, counted from the first layer.
    cpu_experts: int = 0
    cpu_layers: int = 0

    @property
    def cache(self) -> int:
        """Tokens of all slots together."""
        return self.context if self.shared_kv else self.context * self.slots

    @property
    def trained_context(self) -> int:
        key = f"{self.model.card.architecture}.context_length=int:"
        given = [item.removeprefix(key) for arg in self.args for item in arg.split(",") if key in item]
        return int(given[-1]) if given and given[-1].isdecimal() else self.model.card.trained_context

    @property
    def n_ctx(self) -> int:
        """What the server will let one request use."""
        return self.batch or min(-(-self.context // CONTEXT_STEP) * CONTEXT_STEP, self.trained_context)

    @property
    def batch(self) -> int | None:
        """The physical batch, which limits an embedding or rerank input and is reported nowhere."""
        if self.model.card.kind is Kind.CHAT:
            return None
        return min(flags.number(self.args, flags.PHYSICAL_BATCH) or self.context, self.context)

    @property
    def gpu_layers(self) -> int:
        """The output counts as the last layer."""
        layers, given = len(self.model.shape.layers) + 1, flags.number(self.args, flags.GPU_LAYERS)
        return min(layers - self.cpu_layers, layers if given is None else given) if self.gpus else 0

    @property
    def computes_on_host(self) -> bool:
        whole = self.gpu_layers > len(self.model.shape.layers)
        return not whole or bool(self.cpu_experts) or flags.has(self.args, flags.CPU_TENSORS)

    @property
    def projector_gpu(self) -> str | None:
        return self.gpus[0] if self.gpus and not flags.has(self.args, flags.HOST_PROJECTOR) else None

    @property
    def spilled(self) -> str | None:
        """In words, for the status."""
        layers = len(self.model.shape.layers)
        experts = f"the experts of {self.cpu_experts} of {layers} layers" if self.cpu_experts else ""
        whole = f"{self.cpu_layers} of {layers} layers" if self.cpu_layers else ""
        return (
            "everything" if self.cpu_layers > layers else " and ".join(filter(None, (experts, whole))) or None
        )

    def of_draft(self) -> "Launch | None":
        """The draft model, as if it were loaded by itself."""
        if self.draft is None:
            return None
        args = flags.of_draft(self.args)
        draft = replace(self, model=self.draft, args=args, draft=None, cpu_experts=0, cpu_layers=0)
        draft = replace(draft, projector=None, projector_bytes=0)
        if (given := flags.value(args, flags.DEVICE)) is None:
            return draft
        return replace(draft, gpus=() if given == "none" else tuple(given.split(",")), split=())

    def command(self, threads: int | None = None, more: Sequence[str] = ()) -> list[str]:
        words: list[object] = [self.build.engine.server, "--model", self.model.path, "--alias", self.name]
        words += ["--ctx-size", self.cache, "--parallel", self.slots]
        # /slots shows that a quiet backend is at work. A shifted context would lose text in silence.
        words += ["--slots", "--no-context-shift", "--no-webui"]
        if self.shared_kv and not flags.has(self.args, flags.SHARED_KV):
            words.append("--kv-unified")
        kinds = {Kind.CHAT: "--jinja", Kind.EMBEDDING: "--embeddings", Kind.RERANK: "--reranking"}
        words += [kinds[self.model.card.kind], *self.batching()]
        if self.projector:
            words += ["--mmproj", self.projector, *(() if self.projector_gpu else flags.HOST_PROJECTOR)]
        has_draft = flags.has(self.args, flags.DRAFT + flags.HUB_DRAFT)
        if has_draft and not flags.has(self.args, flags.DRAFT_DEVICE):
            words += ["--device-draft", ",".join(self.gpus) or "none"]  # or it would spread over every GPU
        if threads and not flags.has(self.args, flags.THREADS):
            words += ["--threads", threads]
        if "--fit" in self.build.flags and not flags.has(self.args, flags.FIT):
            words += ["--fit", "off"]  # it is fitted already, and a dry run would only delay the load
        if self.gpus and "--no-ui" in self.build.flags:
            words += ["--log-verbosity", 4]  # builds with that flag log their buffer sizes only at this level
        return [str(word) for word in (*words, *more, *self.args, *self.placement())]

    def environment(self) -> dict[str, str]:
        """A projector ignores `--device`, and would go to the machine's first GPU."""
        ours = {"MTMD_BACKEND_DEVICE": self.projector_gpu} if self.projector and self.projector_gpu else {}
        return ours | dict(self.build.env)

    def batching(self) -> list[object]:
        return [] if self.batch is None else ["--batch-size", self.context, "--ubatch-size", self.context]

    def placement(self) -> list[object]:
        """What `args` leave open."""
        words: list[object] = []
        if flags.value(self.args, flags.DEVICE) != (devices := ",".join(self.gpus) or "none"):
            words += ["--device", devices]
        if self.split:
            words += ["--tensor-split", ",".join(map(str, self.split))]
        if self.gpus and flags.value(self.args, flags.GPU_LAYERS) in (None, "auto", "-1"):
            words += ["--n-gpu-layers", self.gpu_layers if self.cpu_layers else ALL_LAYERS]
        if self.cpu_experts:
            layers = "|".join(map(str, range(self.cpu_experts)))
            words += ["--override-tensor", rf"blk\.({layers})\.ffn_.*_(ch)?exps=CPU"]
        return words
