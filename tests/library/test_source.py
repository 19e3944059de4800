import pytest

from gateway.core.errors import GatewayError
from gateway.library.models.source import HubSource, pick_files, projector_for

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
FILES = [
    "README.md",
    "m-Q4_K_M.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m-UD-Q4_K_XL.gguf",
    "m.bf16.gguf",
    "m.f16.gguf",
    "m-IQ4_XS.gguf",
    "mmproj-m-F32.gguf",
    "mmproj-m-F16.gguf",
    *reversed(SPLIT),
]


def pick(selector, files=FILES, projector=False):
    return pick_files(HubSource("o/r", selector), files, projector=projector)


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        ("q6_k", ["m-Q6_K.gguf"]),
        ("Q6_K_L", ["m-Q6_K_L.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("M.BF16.GGUF", ["m.bf16.gguf"]),
        ("Q8_0", SPLIT),
        ("m-Q8_0-00002-of-00002.gguf", SPLIT),
    ],
)
def test_a_selector_picks_exactly_its_files(selector, expected):
    assert pick(selector) == expected


@pytest.mark.parametrize(("selector", "quant"), [("", "F16"), ("f32", "F32"), ("Q4_K_M", "F16")])
def test_a_projector_is_picked_among_projectors(selector, quant):
    assert pick(selector, projector=True) == [f"mmproj-m-{quant}.gguf"]


def test_a_lone_file_needs_no_quantization_in_its_name():
    assert pick("", ["model.gguf", "mmproj.gguf"]) == ["model.gguf"]


@pytest.mark.parametrize(
    ("selector", "files", "message"),
    [
        ("Q4_XS", FILES, "matches no file.*m-Q4_K_M.gguf"),
        ("Q4", FILES, "matches no file"),
        ("", ["a-Q4_K_M.gguf", "b-Q4_K_M.gguf"], "several files.*a-Q4_K_M.gguf, b-Q4_K_M.gguf"),
        ("Q8_0", SPLIT[:1], "00002-of-00002.gguf is missing"),
        ("", ["mmproj.gguf"], "only a projector"),
    ],
)
def test_an_unclear_choice_is_refused_with_the_choices(selector, files, message):
    with pytest.raises(GatewayError, match=message):
        pick(selector, files)


@pytest.mark.parametrize(
    "source", ["hf:", "hf:repo", "hf:a/b/c", "hf:../b", "hf:a/..", "hf:a/b:", "hf:a/b\0"]
)
def test_a_malformed_source_is_refused_with_the_right_form(source):
    with pytest.raises(GatewayError, match="hf:owner/repo:Q4_K_M"):
        HubSource.parse(source)


def test_a_quantization_that_is_there_split_and_merged_is_one_model():
    split = [f"m-q4_k_m-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert pick("Q4_K_M", ["m-q4_k_m.gguf", *split]) == pick("", ["m-q4_k_m.gguf", *split]) == split
    assert pick("Q4_K_M", ["m-q4_k_m.gguf", split[0]]) == ["m-q4_k_m.gguf"]


@pytest.mark.parametrize(
    ("quants", "expected"),
    [
        (["UD-Q4_K_M", "Q8_0"], "UD-Q4_K_M"),
        (["UD-Q4_K_M", "Q4_K_M"], "Q4_K_M"),
        (["UD-Q4_K_XL", "Q8_0", "BF16"], "UD-Q4_K_XL"),
        (["UD-Q6_K", "Q8_0"], "UD-Q6_K"),
    ],
)
def test_a_dynamic_quantization_stands_for_the_plain_one(quants, expected):
    files = [f"m-{quant}.gguf" for quant in quants]
    assert pick("", files) == pick(expected.removeprefix("UD-"), files) == [f"m-{expected}.gguf"]


@pytest.mark.parametrize("name", ["m-dspark-Q4_K_M.gguf", "m-imatrix-Q4_K_M.gguf"])
def test_a_name_that_only_mentions_a_sidecar_is_the_last_choice(name):
    assert pick("", [name, "m-Q8_0.gguf"]) == ["m-Q8_0.gguf"]
    assert pick("", [name]) == [name]


@pytest.mark.parametrize(
    ("model", "files", "expected"),
    [
        ("Q8_0/m-Q8_0.gguf", FILES, "mmproj-m-F16.gguf"),
        ("b/m.gguf", ["mmproj-F16.gguf", "a/mmproj-F16.gguf", "b/mmproj-F32.gguf"], "b/mmproj-F32.gguf"),
        ("m-9b-Q8_0.gguf", ["mmproj-m-2b-Q8_0.gguf", "mmproj-m-9b-F16.gguf"], "mmproj-m-9b-F16.gguf"),
        ("m.gguf", ["other/mmproj.gguf", "mmproj.txt"], None),
    ],
)
def test_a_models_own_projector_is_the_nearest(model, files, expected):
    assert projector_for(model, files) == expected


@pytest.mark.parametrize(
    "draft",
    ["mtp-m-Q4_K_M.gguf", "drafts/EAGLE3-m-Q4_K_M.gguf", "dflash-m-Q8_0.gguf", "dspark-m-Q4_K_M.gguf"],
)
def test_a_draft_is_picked_only_when_it_is_named(draft):
    files = [draft, "m-Q8_0.gguf"]
    assert pick("", files) == pick("Q8_0", files) == ["m-Q8_0.gguf"]
    assert pick(draft, files) == [draft]
    with pytest.raises(GatewayError, match="matches no file"):
        pick("", [draft])
    with pytest.raises(GatewayError, match="matches no file"):
        pick("Q4_K_M", files)
