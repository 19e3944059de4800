"""A tiny model that answers every prompt with one given text, so a real llama-server can say anything.

It loads at once and reads thousands of tokens a second. It borrows the starter chat model's tokenizer and
template, so prompts count the same. It continues a prefill only if it `resumes`. Where a grammar or a bias
turns it from its text it takes a short way out: it closes what is open, and avoids white space.
"""

import asyncio
import hashlib
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import gguf
import numpy as np
from filelock import FileLock

from gateway.library.store import Store, default_root
from tests.support.served import CHAT, chat_model

SMALL_TALK = (  # over 16 tokens, the lowest limit that some clients will ask for
    "Hello there! I am a puppet, and whatever you ask of me, these words are all I have to say. "
    "They come out the same on any machine, at any temperature and in any batch, which is more than "
    "a real model can promise. Thank you for listening, and goodbye."
)
# It names no tool and gives no arguments, so a whole call is the grammar's doing.
HOLLOW_CALL = ['<tool_call>\n{"name": "', "\n</tool_call>"]
WIDTH = 64  # of the model, which spends one dimension on each token of its text
PIECE = 12  # characters in a token, unless the text is too long for that
_PLAIN = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in _PLAIN} | {
    byte: chr(256 + at) for at, byte in enumerate(sorted({*range(256)} - {*_PLAIN}))
}


def puppet(text: str | list[str], trained_context: int = 131072, resumes: bool = False) -> Path:
    """The GGUF file, for a model's `source`. It says `text` in at most 62 tokens, and stops.

    A list names the tokens, which must all differ. If it `resumes`, they are read as such in a prompt too.
    """
    return cached_file(_name(text, trained_context, resumes), partial(_write, text, trained_context, resumes))


def scripted_puppet(scripts: dict[str, list[str]]) -> Path:
    """One whose text depends on how the prompt ends: on a key, or else it says the tokens under "".

    It continues a prefill. A script whose last token is an earlier one goes round for ever.
    """
    return cached_file(_name(scripts), partial(_write_scripts, scripts))


def repertoire(texts: list[str]) -> tuple[Path, list[dict]]:
    """One that can say any of many texts, as one token. With it come the fields that ask for each."""
    first = len(_tokenizer()["tokenizer.ggml.tokens"][0])
    fields = [{"logit_bias": {str(first + at): 20}, "temperature": 0} for at in range(len(texts))]
    return cached_file(_name("repertoire", texts), partial(_write_repertoire, texts)), fields


def _name(*recipe):
    digest = hashlib.sha256(Path(__file__).read_bytes() + json.dumps(recipe).encode()).hexdigest()
    return f"puppet-{digest[:16]}.gguf"


def puppet_model(text: str | list[str] = SMALL_TALK, **changes):
    """`chat_model`, for a test that depends neither on what the starter says nor on how slowly."""
    return chat_model(source=str(puppet(text)), **changes)


def cached_file(name, write):
    """Another process may be writing the same file. The first one stays, since it may be in use already."""
    path = default_root().with_name("llama-gateway-tests") / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"), tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            if not path.exists():
                write(Path(scratch, name))
                Path(scratch, name).replace(path)
    return path


@cache
def _tokenizer():
    """The donor's keys, each with its value and types. GGUFReader takes seconds, so they are kept as JSON."""
    store = Store()
    donor = store.cached(CHAT)
    if donor is None:
        with ThreadPoolExecutor(1) as pool:  # the caller may be inside an event loop
            donor = pool.submit(asyncio.run, store.fetch(CHAT)).result()

    def copy(path):
        fields = gguf.GGUFReader(donor).fields.values()
        keys = {each.name: [each.contents(), each.types] for each in fields if "tokenizer." in each.name}
        path.write_text(json.dumps(keys))

    stat = donor.stat()
    return json.loads(cached_file(f"tokenizer-{stat.st_size}-{stat.st_mtime_ns}.json", copy).read_text())


def _spelled(text):
    """As a byte-level BPE vocabulary spells it."""
    return "".join(SPELLING[byte] for byte in text.encode())


def _pieces(text, vocabulary):
    """Each differs from the others and from every known token, unless the whole text is one."""
    size = max(PIECE, -(-len(text) // (WIDTH - 2)))
    pieces, piece = [], ""

    def is_new(piece):
        return piece not in pieces and _spelled(piece) not in vocabulary

    for char in text:
        piece += char
        if len(piece) >= size and is_new(piece):
            pieces.append(piece)
            piece = ""
    while piece and pieces and (len(piece) < size or not is_new(piece)):
        piece = pieces.pop() + piece
    return [*pieces, piece] if piece else pieces


def _write(text, trained_context, resumes, path):
    pieces = _pieces(text, {*_tokenizer()["tokenizer.ggml.tokens"][0]}) if isinstance(text, str) else text
    assert len({*pieces}) == len(pieces)
    _write_scripts({"": pieces if resumes else list(map(_spelled, pieces))}, path, trained_context, resumes)


def _write_scripts(scripts, path, trained_context=131072, resumes=True):
    known = list(dict.fromkeys(token for cue, script in scripts.items() for token in [cue, *script]))
    steps = {token: at for at, token in enumerate(sorted(known, key=bool))}
    assert len(steps) < WIDTH
    follows = {}
    for cue, script in scripts.items():
        for token, following in zip([cue, *script], [*script, None], strict=True):
            follows.setdefault(steps[token], [following])
    del steps[""]
    _write_model(path, steps, follows, scripts[""][-1:], trained_context, resumes)


def _write_repertoire(texts, path):
    tokens = list(map(_spelled, texts))
    assert len({*tokens}) == len(tokens)
    _write_model(path, dict.fromkeys(tokens, 1), {0: tokens, 1: [None]}, [], 131072, False)


def _write_model(path, steps, follows, last, trained_context, resumes):
    """`steps` gives each token a dimension, and `follows` the tokens after that. None ends the answer."""
    values = {key: value for key, (value, _) in _tokenizer().items()}
    ids = {token: at for at, token in enumerate(values["tokenizer.ggml.tokens"])}
    for token in steps:
        ids.setdefault(token, len(ids))
    kinds = values["tokenizer.ggml.token_type"]
    values["tokenizer.ggml.tokens"] = list(ids)
    kind = gguf.TokenType.USER_DEFINED if resumes else gguf.TokenType.NORMAL
    values["tokenizer.ggml.token_type"] = kinds + [int(kind)] * (len(ids) - len(kinds))

    # The one layer adds nothing, so the next token depends on the last alone: any other starts the chain.
    embedding, output = np.zeros((2, len(ids), WIDTH), np.float16)
    embedding[:, 0] = 1
    for token, step in steps.items():
        embedding[ids[token]] = np.eye(WIDTH)[step]
    end = values["tokenizer.ggml.eos_token_id"]
    blank = tuple(map(_spelled, " \t\r\n"))
    output[[at for token, at in ids.items() if token.startswith(blank)]] = -1
    ways_out = [
        ids[","],
        *map(ids.get, last),
        ids['"'],
        ids["]"],
        ids["}"],
        end,
    ]  # the last is the most liked
    for weight, token in enumerate(ways_out, 1):
        output[token] = weight / 4
    for step, tokens in follows.items():
        output[[ids.get(token, end) for token in tokens], step] = 5

    out = gguf.GGUFWriter(path, "llama")
    out.add_block_count(1)
    out.add_embedding_length(WIDTH)
    out.add_feed_forward_length(WIDTH)
    out.add_context_length(trained_context)
    out.add_head_count(1)
    out.add_layer_norm_rms_eps(1e-6)
    for key, (_, types) in _tokenizer().items():
        out.add_key_value(key, values[key], *map(gguf.GGUFValueType, types))
    out.add_tensor("token_embd.weight", embedding)
    out.add_tensor("output.weight", output)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        out.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        out.add_tensor(f"blk.0.{name}.weight", np.zeros((WIDTH, WIDTH), np.float16))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()
