"""The worker's job that has an engine answer with a tiny model, since `--help` runs none of its kernels."""

import asyncio
from contextlib import closing
from pathlib import Path

import numpy as np

from gateway.backend.backend import do_least_work, wait_until_up
from gateway.backend.http import Endpoint, TransportError
from gateway.backend.log import describe_exit, telling_lines
from gateway.backend.process import Process, child_environment
from gateway.core.errors import GatewayError
from gateway.core.model import Kind, OnProgress
from gateway.library.engines import probe
from gateway.library.failure import unavailable
from gateway.library.models.convert.recipe import transformer

SECONDS = 120  # Metal compiles its shaders at the first start
_WIDTH = 64
_TOKENS = ["<unk>", "<s>", "</s>", "\n", "▁", "a"]


def try_out(scratch: Path, report: OnProgress, *, server: str, name: str) -> None:
    asyncio.run(probe.help_text(Path(server), name))
    _write_model(scratch / "trial.gguf")
    # On the CPU, since a gateway that is serving may have filled the GPU.
    command = [server, "--model", "trial.gguf", "--device", "none", "--ctx-size", "256", "--threads", "1"]
    if failure := asyncio.run(_failure(command, scratch)):
        raise unavailable(f"{name} cannot run a tiny model on this machine: {failure}.")


async def _failure(command: list[str], folder: Path) -> str | None:
    process = Process(command, folder, child_environment())
    endpoint = Endpoint(process.socket)
    try:
        async with asyncio.timeout(SECONDS):
            await wait_until_up(endpoint, lambda: not process.exited.done())
            return None if await do_least_work(endpoint, Kind.CHAT, SECONDS) else "it refuses a prompt"
    except (TransportError, GatewayError, TimeoutError):
        await asyncio.wait([process.exited], timeout=1)
        what = describe_exit(process.exited.result()) if process.exited.done() else "does not answer"
        return "; ".join([f"it {what}", *telling_lines(process.log, 2)])
    finally:
        process.kill()
        await process.exited


def _write_model(path: Path) -> None:
    """A Llama of one layer, whose weights are all zero."""
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(_TOKENS), _WIDTH)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,))
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes |= {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices}
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "max_position_embeddings": 256}
    with closing(transformer("llama", sizes | {"num_hidden_layers": 1, "num_attention_heads": 1})) as writer:
        writer.add_layer_norm_rms_eps(1e-5)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(_TOKENS)
        for name, shape in shapes.items():
            writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
