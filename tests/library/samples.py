"""Small GGUF files and checkpoints for the store's tests."""

import json
from pathlib import Path

import gguf
import numpy as np


def write_model(path, architecture="llama", keys=None, tensors=("token_embd.weight",), rows=4, per_shard=0):
    """Written by the `gguf` package, so that the parser is checked against another implementation."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=per_shard)
    for key, value in ({".context_length": 128} | (keys or {})).items():
        name = architecture + key if key.startswith(".") else key
        add = {bool: writer.add_bool, int: writer.add_uint32, str: writer.add_string, list: writer.add_array}
        add[type(value)](name, value)
    for name in tensors:
        writer.add_tensor(name, np.ones((rows, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def safetensors(shapes):
    header, size = {}, 0
    for name, shape in shapes.items():
        end = size + 2 * int(np.prod(shape))
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [size, end]}
        size = end
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + np.ones(size // 2, np.float16).tobytes()


def llama_checkpoint(config=None, tokenizer=None, layers=1, width=32):
    digits = {"type": "Digits", "individual_digits": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    documents = {
        "config.json": {
            **_shape(layers, width),
            "model_type": "llama",
            "rms_norm_eps": 1e-5,
            "tie_word_embeddings": True,
            **(config or {}),
        },
        "tokenizer.json": {
            "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
            "added_tokens": [{"id": 3, "content": "<end>", "special": True}],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [digits, byte_level]},
            **(tokenizer or {}),
        },
        "tokenizer_config.json": {"eos_token": "<end>"},
    }
    shapes = {"model.embed_tokens.weight": [5, width], "model.norm.weight": [width]}
    shapes |= {f"model.layers.{i}.mlp.down_proj.weight": [width, width] for i in range(layers)}
    return _encoded(documents) | {"model.safetensors": safetensors(shapes)}


def idefics_checkpoint(vision=None, images=None):
    files = llama_checkpoint()
    text, tokenizer = json.loads(files["config.json"]), json.loads(files["tokenizer.json"])
    markers = ["<end>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>"]
    tokenizer["added_tokens"] = [
        {"id": at, "content": each, "special": True} for at, each in enumerate(markers, 3)
    ]
    documents = {
        "config.json": {
            "model_type": "idefics3",
            "tie_word_embeddings": True,
            "text_config": text | {"vocab_size": 7},
            "vision_config": _shape(1, 32) | {"image_size": 8, "patch_size": 4} | (vision or {}),
        },
        "tokenizer.json": tokenizer,
        "preprocessor_config.json": {
            "size": {"longest_edge": 16},
            "max_image_size": {"longest_edge": 8},
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            **(images or {}),
        },
    }
    shapes = {
        "text_model.embed_tokens": [7, 32],
        "text_model.norm": [32],
        "text_model.layers.0.mlp.down_proj": [32, 32],
        "vision_model.embeddings.patch_embedding": [32, 3, 4, 4],
        "vision_model.embeddings.position_embedding": [4, 32],
        "vision_model.encoder.layers.0.mlp.fc2": [32, 32],
        "vision_model.post_layernorm": [32],
        "connector.modality_projection.proj": [32, 128],
    }
    weights = safetensors({f"model.{name}.weight": shape for name, shape in shapes.items()})
    return files | _encoded(documents) | {"model.safetensors": weights}


def bert_checkpoint(config=None, lowercase=True, extra=None):
    vocab = {token: i for i, token in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"])}
    documents = {
        "config.json": {
            **_shape(1, 32),
            "model_type": "bert",
            "architectures": ["BertModel"],
            **(config or {}),
        },
        "tokenizer.json": {
            "model": {"vocab": vocab, "continuing_subword_prefix": "##", "max_input_chars_per_word": 100},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "normalizer": {"type": "BertNormalizer", "lowercase": lowercase},
        },
        **(extra or {}),
    }
    shapes = {"embeddings.word_embeddings.weight": [5, 32], "encoder.layer.0.output.dense.weight": [32, 32]}
    return _encoded(documents) | {"model.safetensors": safetensors(shapes)}


def _shape(layers, width):
    return {
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "hidden_size": width,
        "intermediate_size": width,
        "max_position_embeddings": 64,
        "vocab_size": 5,
    }


def _encoded(documents):
    return {name: json.dumps(document).encode() for name, document in documents.items()}
