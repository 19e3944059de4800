"""Rewrites a BERT reranker so that llama.cpp, which gives every token the query's type, scores it rightly.

The copy has its vocabulary twice. The second has the document's type added in, and `core/token_types.py`
says how its tokens are spelt.
"""

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np

from gateway.core.model import OnProgress
from gateway.core.token_types import DOCUMENT_END, document_word
from gateway.library.disk import publish
from gateway.library.failure import unavailable

_KEY = "tokenizer.ggml."


def write_typed(scratch: Path, report: OnProgress, *, source: str, target: str) -> None:
    """The worker's job."""
    try:
        _write(gguf.GGUFReader(source), scratch / "typed")
    except (LookupError, ValueError, NotImplementedError) as error:
        raise unavailable(f"{source} is not a whole BERT reranker ({error}). Convert it again.") from error
    publish(scratch / "typed", Path(target))


def _write(reader: gguf.GGUFReader, target: Path) -> None:
    fields = {name: each for name, each in reader.fields.items() if name.startswith(("bert.", "tokenizer."))}
    keys = {name: (each.contents(), each.types) for name, each in fields.items()}
    tokens, kinds = keys[f"{_KEY}tokens"][0], keys[f"{_KEY}token_type"][0]
    separator = tokens.index("[SEP]")
    words = [*map(document_word, range(len(tokens))), DOCUMENT_END]
    tokens += [f"▁{word}" for word in words]
    kinds += [int(gguf.TokenType.NORMAL)] * len(words)
    # [CLS] query [SEP] document, and the document brings its own [SEP].
    for name, value in (("bos", True), ("sep", True), ("eos", False)):
        keys[f"{_KEY}add_{name}_token"] = value, [gguf.GGUFValueType.BOOL]
    for name in (f"{_KEY}scores", "bert.vocab_size"):
        keys.pop(name, None)

    tensors = {each.name: (each.data, each.tensor_type) for each in reader.tensors}
    rows, types = (gguf.dequantize(*tensors[f"{name}.weight"]) for name in ("token_embd", "token_types"))
    typed = rows + (types[1] - types[0])
    precision = tensors["token_embd.weight"][1]
    if gguf.GGML_QUANT_SIZES[precision][0] > 1:
        precision = gguf.GGMLQuantizationType.Q8_0
    doubled = np.concatenate([rows, typed, typed[[separator]]])
    tensors["token_embd.weight"] = gguf.quantize(doubled, precision), precision

    with closing(gguf.GGUFWriter(target, "bert")) as writer:
        for name, (value, value_types) in keys.items():
            writer.add_key_value(name, value, *value_types)
        for name, (data, precision) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=precision)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
