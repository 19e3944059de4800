import codecs

import gguf
import numpy as np
import pytest

from gateway.core.errors import GatewayError
from gateway.library.models import download
from gateway.library.models.container import read_container
from gateway.library.models.convert.recipe import Unconvertible
from gateway.library.models.convert.write import choose_recipe, write_gguf
from gateway.library.models.hub import Revision
from gateway.library.store import Store
from tests.library.samples import bert_checkpoint, idefics_checkpoint, llama_checkpoint

CLASSIFIER = {"architectures": ["BertForSequenceClassification"]}


def saved(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def convert(folder, files):
    target = folder / "out.gguf"
    write_gguf(choose_recipe(saved(folder, files)), [folder / "model.safetensors"], target, lambda *_: None)
    return target


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (llama_checkpoint({"model_type": "gpt2"}), "architecture is gpt2"),
        (llama_checkpoint({"rope_scaling": {"rope_type": "llama3"}}), "rope_scaling"),
        (llama_checkpoint({"rope_parameters": {"rope_type": "yarn"}}), "yarn rope scaling"),
        (llama_checkpoint({"hidden_act": "relu"}), "hidden_act"),
        (llama_checkpoint({"quantization_config": {}}), "already quantized"),
        (llama_checkpoint({"vocab_size": 10**12}), "vocab_size"),
        (llama_checkpoint({"num_hidden_layers": 10**9}), "512 layers"),
        (llama_checkpoint({"num_attention_heads": "two"}), "malformed"),
        (llama_checkpoint(tokenizer={"pre_tokenizer": {"type": "Metaspace"}}), "tokenizer is not"),
        (llama_checkpoint(tokenizer={"normalizer": {"type": "NFC"}}), "tokenizer is not"),
        (llama_checkpoint() | {"config.json": b"{"}, "config.json is not valid JSON"),
        (idefics_checkpoint({"hidden_act": "relu"}), "hidden_act"),
        (idefics_checkpoint({"num_hidden_layers": 10**9}), "512 layers"),
        (idefics_checkpoint(images={"do_image_splitting": False}), "without do_image_splitting"),
        (bert_checkpoint(lowercase=False), "keeps case"),
        (bert_checkpoint(CLASSIFIER), "2 labels"),
        (bert_checkpoint({"architectures": ["BertForTokenClassification"]}), "neither embeds nor reranks"),
        (bert_checkpoint({"position_embedding_type": "relative_key"}), "position_embedding_type"),
        (bert_checkpoint(extra={"modules.json": [{"type": "models.Dense"}]}), "Dense module"),
        (bert_checkpoint(extra={"1_Pooling/config.json": {"pooling_mode_max_tokens": True}}), "max_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_not_behave_like_the_original_is_refused(tmp_path, files, reason):
    with pytest.raises(Unconvertible, match=reason):
        choose_recipe(saved(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        (llama_checkpoint({"tie_word_embeddings": False}), "lack the tensor output"),
        (llama_checkpoint({"num_hidden_layers": 2}), "lack the tensor blk.1"),
        (bert_checkpoint(CLASSIFIER | {"num_labels": 1}), "lack the tensor cls"),
        (
            llama_checkpoint() | {"model.safetensors": llama_checkpoint()["model.safetensors"][:-1]},
            "cut short",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_incomplete_weights_are_refused(tmp_path, files, reason):
    with pytest.raises(Unconvertible, match=reason):
        convert(tmp_path, files)


def test_settings_that_change_the_output_are_carried_over(tmp_path):
    begins = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "a"}}, {"Sequence": {}}]}
    llama = llama_checkpoint({"rope_parameters": {"rope_theta": 5e5}}, {"post_processor": begins})
    llama["tokenizer_config.json"] = b'{"bos_token": {"content": "a"}, "eos_token": "<end>"}'
    llama["chat_template.jinja"] = b"{{ messages }}"
    keys = read_container(convert(tmp_path / "llama", llama)).keys
    assert keys["llama.rope.freq_base"] == 5e5
    assert keys["tokenizer.ggml.add_bos_token"] is True
    assert keys["tokenizer.chat_template"] == "{{ messages }}"

    bert = bert_checkpoint(extra={"1_Pooling/config.json": {"pooling_mode_cls_token": True}})
    assert read_container(convert(tmp_path / "bert", bert)).keys["bert.pooling_type"] == gguf.PoolingType.CLS


def test_the_halves_of_each_rotary_head_are_interleaved(tmp_path):
    recipe = choose_recipe(saved(tmp_path, llama_checkpoint(width=8)))
    rows = np.arange(8, dtype=np.float32).reshape(8, 1)
    for projection, order in (("q", "02134657"), ("k", "02134657"), ("v", "01234567")):
        name = recipe.rename(f"model.layers.0.self_attn.{projection}_proj.weight")
        assert recipe.rearrange(name, rows).ravel().tolist() == list(map(int, order))


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    clean = llama_checkpoint()
    marked = {
        name: codecs.BOM_UTF8 + data + b"\r\n" for name, data in clean.items() if name.endswith(".json")
    }
    assert convert(tmp_path / "a", clean | marked).read_bytes() == convert(tmp_path / "b", clean).read_bytes()


@pytest.mark.parametrize("projector_first", [False, True])
async def test_one_download_gives_a_model_that_sees_and_its_projector(hub, store, projector_first):
    hub.add("o/r", idefics_checkpoint())
    files = {
        each: await store.fetch("hf:o/r", projector=each) for each in (projector_first, not projector_first)
    }
    model, projector = (read_container(files[each]) for each in (False, True))
    assert store.own_projector("hf:o/r") == files[True] and hub.downloads.count("model.safetensors") == 1
    assert (len(model.tensors), len(projector.tensors)) == (3, 5)
    assert projector.keys["clip.vision.preproc_image_size"] == 16
    files[True].unlink()
    assert store.cached("hf:o/r") is None


async def test_the_cost_of_a_conversion_counts_its_safetensors(hub, store, tmp_path):
    hub.add("o/r", files := llama_checkpoint())
    planning = Store(store.root, scratch=tmp_path / "headers")
    converted = (await planning.fetch("hf:o/r")).stat().st_size
    download, disk = planning.cost("hf:o/r")
    assert download == len(files["model.safetensors"])
    assert 0 < disk - download - converted < 2000  # its ref
    await store.fetch("hf:o/r")
    assert planning.cost("hf:o/r") == (0, 0)


async def test_a_model_that_does_not_see_gives_no_projector(hub, store):
    hub.add("o/r", llama_checkpoint())
    with pytest.raises(GatewayError, match="no vision encoder"):
        await store.fetch("hf:o/r", projector=True)
    assert "model.safetensors" not in hub.downloads


async def test_a_refusal_asks_for_a_gguf_before_any_weights_are_downloaded(hub, store):
    hub.add("o/r", llama_checkpoint({"model_type": "qwen3"}))
    with pytest.raises(GatewayError, match=r"architecture is qwen3.*Bring a GGUF"):
        await store.fetch("hf:o/r")
    assert "config.json" in hub.downloads and "model.safetensors" not in hub.downloads


@pytest.mark.parametrize(
    ("source", "sizes", "reason"),
    [
        ("hf:o/r", {f"model-0000{i}-of-00002.safetensors": 3 << 30 for i in (1, 2)}, "6.0 GiB"),
        ("hf:o/r", {"pytorch_model.bin": 1}, "lacks config.json or model.safetensors"),
        ("hf:o/r:Q4_K_M", {"model.safetensors": 1}, "only Q8_0"),
    ],
)
def test_the_listing_alone_can_refuse(monkeypatch, tmp_path, source, sizes, reason):
    monkeypatch.setattr(Revision, "latest", lambda name: Revision(name, "abc", {"config.json": 1, **sizes}))
    monkeypatch.delattr(Revision, "download")
    with pytest.raises(GatewayError, match=f"{reason}.*Bring a GGUF"):
        download.download(tmp_path, print, models=str(tmp_path), source=source, projector=False)
