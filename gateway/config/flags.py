"""What the gateway needs to know about llama-server's own flags, as given in a model's `args`."""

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
PHYSICAL_BATCH = ("-ub", "--ubatch-size")
MAX_TOKENS = ("-n", "--predict", "--n-predict")
NO_JINJA = ("--no-jinja",)
PROJECTOR = ("-mm", "--mmproj", "-mmu", "--mmproj-url")
TEMPLATE = ("--chat-template",)
TEMPLATE_FILE = ("--chat-template-file",)
NO_PROJECTOR = ("--no-mmproj", "--no-mmproj-auto")
SEED = ("-s", "--seed")
SHARED_KV = ("-kvu", "--kv-unified")
FILES = (
    *("--chat-template-file", "--grammar-file", "-jf", "--json-schema-file", "--lora", "--control-vector"),
    *("-mm", "--mmproj", "-md", "--model-draft"),
)
GPU_LAYERS = ("-ngl", "--gpu-layers", "--n-gpu-layers")
# With any of these the user decides how much of the model goes to a GPU.
PARTIAL_OFFLOAD = (
    *GPU_LAYERS,
    *("-ot", "--override-tensor"),
    *("-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe", "-nkvo", "--no-kv-offload"),
)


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
