"""/infill gives the model the prompt that llama-server would under its default batch."""

import psutil
import pytest

from tests.support.answers import read
from tests.support.models.puppet import puppet_model
from tests.support.served import Served

CODE = "".join(f"x{at} = f({at})  # <filename>\n" for at in range(200))  # with a control token's text
FILES = [{"filename": "a.py", "text": CODE[:900]}, {"text": "b = 1\n"}]
BODIES = [
    {"input_prefix": "", "input_suffix": ""},
    {"input_prefix": CODE[:900], "input_suffix": [504, CODE[:500]], "input_extra": FILES},
    {"input_prefix": CODE, "input_suffix": CODE, "prompt": "y = ", "input_extra": FILES * 3, "stream": True},
]


def tokens(**ids):
    """Makes some of the starter's control tokens those of an infill."""
    pairs = (f"tokenizer.ggml.fim_{name}_token_id=int:{token}" for name, token in ids.items())
    return ["--override-kv", ",".join(pairs)]


@pytest.mark.parametrize(
    "args",
    [
        tokens(pre=7, suf=8, mid=9, sep=5),
        [
            *tokens(pre=7, suf=8, mid=9),
            "--override-kv",
            "tokenizer.ggml.add_bos_token=bool:true",
            "--spm-infill",
        ],
    ],
    ids=["named files", "suffix first"],
)
def test_a_lowered_batch_clips_no_more_of_the_code(fetched, args):
    model, args = puppet_model(context=3072, slots=1), [*args, "--n-predict", "100"]
    models = {
        "lowered": model | {"args": [*model["args"], *args]},
        "default": model | {"args": [*model["args"], *args, "--batch-size", "2048"]},
    }
    with Served({"models": models}) as served:
        for body in BODIES:
            ours, theirs = (read(served.post("/infill", body | {"model": name})) for name in models)
            for key in ("prompt", "tokens_evaluated"):
                assert ours.events[-1][key] == theirs.events[-1][key]
            assert ours.text == theirs.text != ""
        command = psutil.Process(served.pids("lowered")[0]).cmdline()
        assert int(command[command.index("--batch-size") + 1]) < 2048
