"""Models with a real one's shape and no weights: sparse files, which llama.cpp sizes as it would the real.

On the CPU one would fill real memory, so load them on pretend GPUs only.
"""

import hashlib
import math
import os
import struct
from functools import partial
from pathlib import Path

import gguf

from tests.support.models.puppet import SPELLING, cached_file

Q, F = gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.F32
_TYPES = {int: 4, gguf.TokenType: 5, float: 6, str: 8, list: 9}  # as GGUF numbers them


def attention(embd, heads, kv_heads, size):
    return {
        "attn_norm.weight": (embd,),
        "attn_q.weight": (embd, heads * size),
        "attn_k.weight": (embd, kv_heads * size),
        "attn_v.weight": (embd, kv_heads * size),
        "attn_output.weight": (heads * size, embd),
    }


def dense(embd, ff):
    return {"ffn_gate.weight": (embd, ff), "ffn_up.weight": (embd, ff), "ffn_down.weight": (ff, embd)}


def experts(embd, ff, count):
    return {
        "ffn_gate_inp.weight": (embd, count),
        "ffn_gate_exps.weight": (embd, ff, count),
        "ffn_up_exps.weight": (embd, ff, count),
        "ffn_down_exps.weight": (ff, embd, count),
    }


def keys(layers, embd, ff, heads, kv_heads, size, context, **more):
    return {
        "block_count": layers,
        "embedding_length": embd,
        "feed_forward_length": ff,
        "context_length": context,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
    } | {k.replace("__", "."): v for k, v in more.items()}


def gemma3(layers, embd, ff, heads, kv_heads, size, n_vocab=262144, window=1024):
    norms = {f"{name}_norm.weight": (embd,) for name in ("post_attention", "ffn", "post_ffw")}
    block = (
        attention(embd, heads, kv_heads, size)
        | dense(embd, ff)
        | norms
        | {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}
    )
    return (
        "gemma3",
        n_vocab,
        True,
        keys(layers, embd, ff, heads, kv_heads, size, 131072, attention__sliding_window=window),
        block,
    )


def llama(layers, embd, ff, heads):
    block = attention(embd, heads, 8, 128) | dense(embd, ff) | {"ffn_norm.weight": (embd,)}
    return (
        "llama",
        128256,
        False,
        keys(layers, embd, ff, heads, 8, 128, 131072, rope__dimension_count=128),
        block,
    )


def qwen3moe(layers, embd, ff, heads):
    block = (
        attention(embd, heads, 4, 128)
        | experts(embd, ff, 128)
        | {"ffn_norm.weight": (embd,), "attn_q_norm.weight": (128,), "attn_k_norm.weight": (128,)}
    )
    return (
        "qwen3moe",
        151936,
        False,
        keys(
            layers,
            embd,
            6144,
            heads,
            4,
            128,
            262144,
            expert_count=128,
            expert_used_count=8,
            expert_feed_forward_length=ff,
        ),
        block,
    )


def gpt_oss(layers, count):
    block = (
        attention(2880, 64, 8, 64)
        | experts(2880, 2880, count)
        | {
            "post_attention_norm.weight": (2880,),
            "attn_sinks.weight": (64,),
            "attn_q.bias": (4096,),
            "attn_k.bias": (512,),
            "attn_v.bias": (512,),
            "attn_output.bias": (2880,),
            "ffn_gate_inp.bias": (count,),
        }
        | {f"ffn_{part}_exps.bias": (2880, count) for part in ("gate", "up", "down")}
    )
    return (
        "gpt-oss",
        201088,
        False,
        keys(
            layers,
            2880,
            2880,
            64,
            8,
            64,
            131072,
            attention__sliding_window=128,
            expert_count=count,
            expert_used_count=4,
            expert_feed_forward_length=2880,
        ),
        block,
    )


def mamba(layers, embd):
    inner, state, rank = 2 * embd, 16, 32
    block = {
        "attn_norm.weight": (embd,),
        "ssm_in.weight": (embd, 2 * inner),
        "ssm_conv1d.weight": (4, inner),
        "ssm_conv1d.bias": (inner,),
        "ssm_x.weight": (inner, rank + 2 * state),
        "ssm_dt.weight": (rank, inner),
        "ssm_dt.bias": (inner,),
        "ssm_a": (state, inner),
        "ssm_d": (inner,),
        "ssm_out.weight": (inner, embd),
    }
    ssm = {"conv_kernel": 4, "inner_size": inner, "state_size": state, "time_step_rank": rank}
    settings = keys(layers, embd, 0, 0, 0, 0, 2**20) | {f"ssm.{key}": value for key, value in ssm.items()}
    return "mamba", 50280, True, settings, block


SHAPES = {
    "llama-1b": llama(16, 2048, 8192, 16),
    "llama-8b": llama(32, 4096, 14336, 32),
    "llama-70b": llama(80, 8192, 28672, 64),
    "gemma3-4b": gemma3(34, 2560, 10240, 8, 4, 256),
    "gemma3-12b": gemma3(48, 3840, 15360, 16, 8, 256),
    "gemma3-27b": gemma3(62, 5376, 21504, 32, 16, 128),
    "gemma3-tiny": gemma3(6, 64, 128, 2, 1, 32, n_vocab=49152, window=128),
    "qwen3-30b-a3b": qwen3moe(48, 2048, 768, 32),
    "gpt-oss-20b": gpt_oss(24, 32),
    "mamba-tiny": mamba(6, 64),
}


def hollow(name: str, real_vocabulary: bool = False) -> Path:
    """A vocabulary of the real size is part of a model's memory, and most of the time of a load."""
    digest = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]
    n_vocab = SHAPES[name][1] if real_vocabulary else 512
    return cached_file(f"{name}-{n_vocab}-{digest}.gguf", partial(_write, name, n_vocab))


def hollow_model(name, *args, real_vocabulary=False, **changes):
    """A model's entry in a config. These flags keep llama-server from touching the weights."""
    flags = ["--threads", "1", "--no-warmup", "--no-repack", *map(str, args)]
    return {"source": str(hollow(name, real_vocabulary)), "args": flags} | changes


def _write(name, n_vocab, path):
    """By hand, since GGUFWriter takes seconds over a vocabulary."""
    arch, _, tied, settings, block = SHAPES[name]
    embd = settings["embedding_length"]
    tokens = ["<|im_end|>", "ab", *(SPELLING[byte] for byte in range(256))]
    unused = n_vocab - len(tokens)
    values = {f"{arch}.{key}": value for key, value in settings.items()} | {
        "general.architecture": arch,
        "general.file_type": int(gguf.LlamaFileType.MOSTLY_Q4_0),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"u{n}" for n in range(unused)],
        "tokenizer.ggml.token_type": [gguf.TokenType.CONTROL] + [gguf.TokenType.NORMAL] * (n_vocab - 1),
        "tokenizer.ggml.merges": ["a b"],
        "tokenizer.ggml.bos_token_id": 0,
        "tokenizer.ggml.eos_token_id": 0,
    }
    tensors = {"token_embd.weight": (embd, n_vocab), "output_norm.weight": (embd,)}
    tensors |= {} if tied else {"output.weight": (embd, n_vocab)}
    for layer in range(settings["block_count"]):
        tensors |= {f"blk.{layer}.{key}": shape for key, shape in block.items()}
    header = bytearray(b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(values)))
    for key, value in values.items():
        header += _packed(key) + struct.pack("<I", _TYPES[type(value)]) + _packed(value)
    total = 0
    for key, shape in tensors.items():
        kind = F if len(shape) == 1 or shape[0] % 32 or key.endswith("bias") or "gate_inp" in key else Q
        per_block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        header += _packed(key) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, total)
        total += -(-math.prod(shape) // per_block * block_bytes // 32) * 32
    path.write_bytes(header)
    os.truncate(path, -(-len(header) // 32) * 32 + total)


def _packed(value):
    if isinstance(value, str):
        return struct.pack("<Q", len(encoded := value.encode())) + encoded
    if isinstance(value, list):
        return struct.pack("<IQ", _TYPES[type(value[0])], len(value)) + b"".join(map(_packed, value))
    return struct.pack("<f" if isinstance(value, float) else "<I", value)
