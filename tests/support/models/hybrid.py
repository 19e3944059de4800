"""Small models with random weights that mix recurrent and attention layers. Their text is noise, but their
state cannot be rolled back, so their caching and drafting are those of the real ones."""

import hashlib
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from tests.support.models.puppet import _tokenizer, cached_file

WIDTH, INNER, HEADS = 128, 512, 2


def hybrid(architecture="lfm2", layers="rrarra", mtp=False) -> Path:
    """`layers` has an `r` for each recurrent layer and an `a` for each with attention.

    Only `qwen35` can have an MTP head.
    """
    recipe = Path(__file__).read_bytes() + repr((architecture, layers, mtp)).encode()
    name = f"hybrid-{hashlib.sha256(recipe).hexdigest()[:16]}.gguf"
    return cached_file(name, partial(_write, architecture, layers + "m" * mtp))


def _lfm2(kind):
    """Each tensor's shape, rows first."""
    head = WIDTH // HEADS
    if kind == "r":
        shapes = {"in_proj": (3 * WIDTH, WIDTH), "out_proj": (WIDTH, WIDTH), "conv": (WIDTH, 3)}
        return {f"shortconv.{name}": shape for name, shape in shapes.items()} | {"ffn_norm": (WIDTH,)}
    shapes = {"q": (WIDTH, WIDTH), "k": (head, WIDTH), "v": (head, WIDTH), "output": (WIDTH, WIDTH)}
    shapes |= {"q_norm": (head,), "k_norm": (head,)}
    return {f"attn_{name}": shape for name, shape in shapes.items()} | {"ffn_norm": (WIDTH,)}


def _qwen35(kind):
    shapes = {"post_attention_norm": (WIDTH,)}
    if kind == "r":
        shapes |= {"attn_qkv": (3 * WIDTH, WIDTH), "attn_gate": (WIDTH, WIDTH), "ssm_out": (WIDTH, WIDTH)}
        shapes |= {"ssm_conv1d": (3 * WIDTH, 4), "ssm_norm": (WIDTH // HEADS,)}
        return shapes | {"ssm_beta": (HEADS, WIDTH), "ssm_alpha": (HEADS, WIDTH)}
    shapes |= _lfm2(kind) | {"attn_q": (2 * WIDTH, WIDTH)}
    del shapes["ffn_norm"]
    if kind == "m":
        shapes |= {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}
    return shapes


def _write(architecture, layers, path):
    random, out, head = np.random.default_rng(1), gguf.GGUFWriter(path, architecture), WIDTH // HEADS
    sizes = {"block_count": len(layers), "embedding_length": WIDTH, "feed_forward_length": INNER}
    sizes |= {"context_length": 32768, "attention.head_count": HEADS}
    if architecture == "lfm2":
        sizes["shortconv.l_cache"] = 3
        out.add_head_count_kv([int(kind != "r") for kind in layers])
    else:
        sizes |= {"attention.head_count_kv": 1, "full_attention_interval": layers.index("a") + 1}
        sizes |= {"ssm.conv_kernel": 4, "ssm.inner_size": WIDTH, "ssm.state_size": head}
        sizes |= {"ssm.time_step_rank": HEADS, "ssm.group_count": HEADS, "rope.dimension_count": head}
        sizes["nextn_predict_layers"] = layers.count("m")
        out.add_rope_dimension_sections([11, 11, 10, 0])
    for key, value in sizes.items():
        out.add_uint32(f"{architecture}.{key}", value)
    out.add_layer_norm_rms_eps(1e-6)
    for key, (value, types) in _tokenizer().items():
        out.add_key_value(key, value, *map(gguf.GGUFValueType, types))

    shapes = {"token_embd": (len(_tokenizer()["tokenizer.ggml.tokens"][0]), WIDTH)}
    shapes["token_embd_norm" if architecture == "lfm2" else "output_norm"] = (WIDTH,)
    for at, kind in enumerate(layers):
        own = {"ffn_gate": (INNER, WIDTH), "ffn_up": (INNER, WIDTH), "ffn_down": (WIDTH, INNER)}
        own |= {"attn_norm": (WIDTH,)} | (_lfm2 if architecture == "lfm2" else _qwen35)(kind)
        shapes |= {f"blk.{at}.{name}": shape for name, shape in own.items()}
        if architecture == "qwen35" and kind == "r":
            out.add_tensor(f"blk.{at}.ssm_dt.bias", np.zeros(HEADS, np.float32))
            out.add_tensor(f"blk.{at}.ssm_a", -np.ones(HEADS, np.float32))
    for name, shape in shapes.items():
        values = np.ones(shape) if len(shape) == 1 else random.normal(0, 0.05, shape)
        narrow = len(shape) == 1 or min(shape) <= 4  # llama.cpp takes these only at full precision
        out.add_tensor(f"{name}.weight", values.astype(np.float32 if narrow else np.float16))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
