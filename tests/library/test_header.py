import os
import struct

import gguf
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.core.errors import GatewayError
from gateway.core.model import Card, Kind
from gateway.library.models import ggml
from gateway.library.models.header import read_card, read_model
from tests.library.samples import write_model

SHAPE = {
    ".block_count": 4,
    ".embedding_length": 64,
    ".attention.head_count": 8,
    ".attention.head_count_kv": 2,
    "general.file_type": 15,
    "tokenizer.ggml.tokens": ["a", "é", "<fim_prefix>"],
    "tokenizer.chat_template": "{{ ü }}",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def test_the_card_holds_the_facts_of_the_header(path):
    assert read_card(write_model(path, keys=SHAPE)) == Card(
        architecture="llama",
        kind=Kind.CHAT,
        trained_context=128,
        n_vocab=3,
        embedding_length=64,
        parameters=128,
        quantization="Q4_K_M",
        file_bytes=path.stat().st_size,
        kv_bytes_per_token=256,
        chat_template="{{ ü }}",
    )


@pytest.mark.parametrize(
    ("architecture", "keys", "tensor", "kind"),
    [
        ("qwen3", {".pooling_type": 0}, "t", Kind.CHAT),
        ("qwen3", {".pooling_type": 3}, "t", Kind.EMBEDDING),
        ("qwen3", {".pooling_type": 4}, "t", Kind.RERANK),
        ("other", {".attention.causal": False}, "t", Kind.EMBEDDING),
        ("nomic-bert", {}, "t", Kind.EMBEDDING),
        ("bert", {".pooling_type": 1}, "cls.weight", Kind.EMBEDDING),
        ("bert", {}, "cls.output.weight", Kind.RERANK),
        ("jina-bert-v2", {}, "cls.weight", Kind.RERANK),
    ],
)
def test_the_kind_comes_from_pooling_attention_and_head(path, architecture, keys, tensor, kind):
    assert read_card(write_model(path, architecture, keys, [tensor])).kind is kind


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({".attention.head_count_kv": [0, 2, 0, 1]}, 96),
        ({".attention.key_length": 24, ".attention.value_length": 16}, 640),
        ({".full_attention_interval": 4}, 64),
        ({".attention.head_count": 0}, 0),
        ({".attention.causal": False}, 0),
    ],
)
def test_the_kv_cache_counts_only_layers_that_have_one(path, keys, expected):
    assert read_card(write_model(path, keys=SHAPE | keys)).kv_bytes_per_token == expected


@pytest.mark.parametrize(
    "keys",
    [
        {f"tokenizer.ggml.fim_{role}_token_id": 0 for role in ("pre", "suf", "mid")},
        {"tokenizer.ggml.tokens": ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]},
        {"tokenizer.ggml.tokens": ["▁<PRE>", "▁<SUF>", "▁<MID>"]},
    ],
)
def test_infill_tokens_are_found_by_key_or_by_spelling(path, keys):
    assert read_card(write_model(path, keys=keys)).infill


@pytest.mark.parametrize(
    ("declared", "tensor", "layers"),
    [(1, "blk.3", 1), (2, "blk.2", 2), (1, "other", 0), (0, "blk.3", 0), (4, "blk.0", 0)],
)
def test_an_mtp_head_counts_only_with_its_weights_and_a_trunk(path, declared, tensor, layers):
    keys = SHAPE | {".nextn_predict_layers": declared}
    write_model(path, keys=keys, tensors=[f"{tensor}.nextn.eh_proj.weight"])
    assert read_model(path).shape.mtp_layers == layers


@pytest.mark.parametrize(
    ("key", "recurrent"),
    [
        (".ssm.state_size", True),
        (".wkv.head_size", True),
        (".shortconv.l_cache", True),
        (".attention.sliding_window", False),
    ],
)
def test_a_running_state_is_found_by_its_keys_whatever_the_architecture(path, key, recurrent):
    assert read_model(write_model(path, "unheard-of", SHAPE | {key: 4})).shape.recurrent is recurrent


def test_a_vocabulary_larger_than_one_read_is_counted(path):
    keys = {"tokenizer.ggml.tokens": [f"token{i}" for i in range(80_000)], "tokenizer.chat_template": "after"}
    card = read_card(write_model(path, keys=keys))
    assert (card.n_vocab, card.chat_template) == (80_000, "after")


def test_a_split_model_counts_every_shard_and_needs_them_all(path):
    write_model(path, tensors=["a", "b", "c"], per_shard=1)
    shards = sorted(path.parent.glob("*.gguf"))
    card = read_card(shards[0])
    assert (card.parameters, card.file_bytes) == (384, sum(shard.stat().st_size for shard in shards))
    with pytest.raises(GatewayError, match="Name its first part, m-00001-of-00003"):
        read_card(shards[1])
    shards[2].unlink()
    with pytest.raises(GatewayError, match=r"m-00003-of-00003\.gguf is missing"):
        read_card(shards[0])
    with pytest.raises(GatewayError, match="one of 3 parts"):
        read_card(shards[0].rename(path))


def test_a_file_cut_at_any_byte_is_refused(path):
    size = write_model(path, keys=SHAPE).stat().st_size
    for length in reversed(range(size)):
        os.truncate(path, length)
        with pytest.raises(GatewayError, match="truncated" if length >= 4 else "not a GGUF"):
            read_card(path)


@pytest.mark.parametrize(
    ("n_keys", "rest", "message"),
    [
        (2**60, b"", "4,096 keys"),
        (1, struct.pack("<Q", 2**62), "64 MiB"),
        (1, struct.pack("<QIIQ", 0, 9, 8, 2**62), "4,000,000 strings"),
        (1, struct.pack("<QIIQ", 0, 9, 6, 2**62), "64 MiB"),
        (1, struct.pack("<QIIQ", 0, 9, 9, 1), "type 9"),
    ],
)
def test_absurd_counts_are_refused_before_they_are_read(path, n_keys, rest, message):
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, n_keys) + rest)
    with pytest.raises(GatewayError, match=message):
        read_card(path)


@settings(derandomize=True, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck))
@given(st.dictionaries(st.integers(0, 520), st.integers(0, 13) | st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_header_gives_a_sane_card_or_a_clear_error(path, damage):
    data = bytearray(write_model(path, keys=SHAPE).read_bytes())
    for position, byte in damage.items():
        data[position] = byte
    path.write_bytes(data)
    try:
        card = read_card(path)
    except GatewayError as error:
        assert str(path) in error.message
    else:
        assert card.trained_context > 0 and card.kv_bytes_per_token >= 0


def test_what_is_not_a_model_is_named(path):
    os.mkfifo(path.with_name("pipe"))
    for other in (path, path.parent, path.with_name("pipe")):
        with pytest.raises(GatewayError, match="is not a file"):
            read_card(other)
    with pytest.raises(GatewayError, match="mmproj:"):
        read_card(write_model(path, "clip"))
    with pytest.raises(GatewayError, match="no whole model"):
        read_card(write_model(path, keys={"general.type": "adapter"}))


def test_the_type_tables_agree_with_the_gguf_package():
    assert dict(ggml.BLOCKS) == {number: gguf.GGML_QUANT_SIZES[number] for number in ggml.BLOCKS}
    for number, name in ggml.FILE_TYPES.items():
        assert gguf.LlamaFileType(number).name.partition("_")[2] == name
