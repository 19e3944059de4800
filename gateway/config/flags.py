"""What the gateway needs to know about llama-server's own flags, as given in a model's `args`."""

import re
from collections.abc import Sequence
from itertools import pairwise

# Flags that the gateway sets itself, with the config key to use instead.
OWNED = {
    flag: key
    for key, flags in {
        "source": "-m --model -mu --model-url -hf -hfr --hf-repo -hff --hf-file -dr --docker-repo",
        "host": "--host",
        "port": "--port",
        "context": "-c --ctx-size",
        "slots": "-np --parallel",
        "api_keys": "--api-key --api-key-file",
    }.items()
    for flag in flags.split()
}
DEVICE = ("-dev", "--device")
BATCH = ("-b", "--batch-size")
PHYSICAL_BATCH = ("-ub", "--ubatch-size")
MAX_TOKENS = ("-n", "--predict", "--n-predict")
NO_JINJA = ("--no-jinja",)
PROJECTOR = ("-mm", "--mmproj", "-mmu", "--mmproj-url")
TEMPLATE = ("--chat-template",)
TEMPLATE_FILE = ("--chat-template-file",)
NO_PROJECTOR = ("--no-mmproj", "--no-mmproj-auto")
SHARED_KV = ("-kvu", "--kv-unified")
FILES = (
    *("--chat-template-file", "--grammar-file", "-jf", "--json-schema-file", "--lora", "--control-vector"),
    *("-mm", "--mmproj", "-md", "--model-draft"),
)
SEPARATE_KV = ("-no-kvu", "--no-kv-unified")
THREADS = ("-t", "--threads")
KEY_TYPE = ("-ctk", "--cache-type-k")
VALUE_TYPE = ("-ctv", "--cache-type-v")
FLASH_ATTENTION = ("-fa", "--flash-attn")
FULL_WINDOW = ("--swa-full",)
HOST_KV = ("-nkvo", "--no-kv-offload")
HOST_PROJECTOR = ("--no-mmproj-offload",)
FIT = ("-fit", "--fit")
FIT_MARGIN = ("-fitt", "--fit-target")
FIT_CONTEXT = ("-fitc", "--fit-ctx")
SPLIT_MODE = ("-sm", "--split-mode")
TENSOR_SPLIT = ("-ts", "--tensor-split")
MAIN_GPU = ("-mg", "--main-gpu")
GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
OVERRIDE_TENSOR = ("-ot", "--override-tensor")
CPU_MOE = ("-cmoe", "--cpu-moe")
N_CPU_MOE = ("-ncmoe", "--n-cpu-moe")
N_CPU_FFN = ("-ncffn", "--n-cpu-ffn")
# With any of these the user decides which tensors stay off the GPU.
CPU_TENSORS = (*OVERRIDE_TENSOR, *CPU_MOE, *N_CPU_MOE, *N_CPU_FFN)
SPECULATION = ("--spec-type", "--spec-default")
NGRAM_MATCHED = ("--spec-ngram-simple-size-n",)
NGRAM_DRAFTED = ("--spec-ngram-simple-size-m",)
DRAFT = ("-md", "--model-draft", "--spec-draft-model")
HUB_DRAFT = ("-hfd", "-hfrd", "--hf-repo-draft", "--spec-draft-hf")
DRAFT_DEVICE = ("-devd", "--device-draft", "--spec-draft-device")
# A draft model inherits all flags but these, for which it has its own.
_DRAFT_OWN = {
    DEVICE: DRAFT_DEVICE,
    GPU_LAYERS: ("-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "--spec-draft-ngl"),
    KEY_TYPE: ("-ctkd", "--cache-type-k-draft", "--spec-draft-type-k"),
    VALUE_TYPE: ("-ctvd", "--cache-type-v-draft", "--spec-draft-type-v"),
    OVERRIDE_TENSOR: ("-otd", "--override-tensor-draft", "--spec-draft-override-tensor"),
    CPU_MOE: ("-cmoed", "--cpu-moe-draft", "--spec-draft-cpu-moe"),
    N_CPU_MOE: ("-ncmoed", "--n-cpu-moe-draft", "--spec-draft-n-cpu-moe", "--spec-draft-ncmoe"),
    N_CPU_FFN: (),
}
_FLAG = re.compile(r"--?[a-zA-Z][\w-]*")


def name_of(arg: str) -> str:
    """llama-server reads `--ctx_size` as `--ctx-size`."""
    return arg.partition("=")[0].replace("_", "-")


def has(args: Sequence[str], names: Sequence[str]) -> bool:
    return any(name_of(arg) in names for arg in args)


def files(args: Sequence[str]) -> list[tuple[str, str]]:
    """Each flag that names a file, with the file. Adapters come several to a flag."""
    return [
        (flag, file)
        for arg, word in pairwise(args)
        if (flag := name_of(arg)) in FILES
        for file in (word.split(",") if flag in ("--lora", "--control-vector") else [word])
    ]


def value(args: Sequence[str], names: Sequence[str]) -> str | None:
    """The word after the flag. As in llama-server, the last one wins."""
    found = [args[at + 1] for at, arg in enumerate(args[:-1]) if name_of(arg) in names]
    return found[-1] if found else None


def number(args: Sequence[str], names: Sequence[str]) -> int | None:
    """The flag's value, or the first of a list of them, if that is a count."""
    first = (value(args, names) or "").partition(",")[0]
    return int(first) if first.isdecimal() and len(first) < 19 else None


def grouped(args: Sequence[str]) -> list[list[str]]:
    """Each flag with the values that follow it."""
    groups: list[list[str]] = []
    for arg in args:
        if _FLAG.fullmatch(arg):
            groups.append([name_of(arg)])
        elif groups:
            groups[-1].append(arg)
    return groups


def of_draft(args: Sequence[str]) -> tuple[str, ...]:
    """The flags that would load the draft model by itself as it is loaded beside its model."""
    renamed = {flag: plain[-1] for plain, own in _DRAFT_OWN.items() for flag in own}
    dropped = {flag for plain in (*_DRAFT_OWN, DRAFT) for flag in plain}
    kept = [group for group in grouped(args) if group[0] not in dropped]
    return tuple(word for flag, *values in kept for word in (renamed.get(flag, flag), *values))


def in_help(text: str) -> frozenset[str]:
    """The flags that a program's `--help` lists."""
    heads = re.findall(r"^-[\w-]+(?:, +-[\w-]+)*", text, re.MULTILINE)
    return frozenset(flag for head in heads for flag in _FLAG.findall(head))
