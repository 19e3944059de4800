import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.core.errors import GatewayError
from gateway.wire.json import MAX_DEPTH, decode_body
from gateway.wire.outline import outline

WIDE = dict.fromkeys(map(str, range(300)), 0)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, 0.5, "text", WIDE]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


def by_recursion(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    depths, counts = zip((0, 0), *map(by_recursion, inner), strict=True)
    return 1 + max(depths), sum(counts) + (value == WIDE) * 300**2 // 2


@settings(derandomize=True, max_examples=200, deadline=None)
@given(VALUES)
def test_the_outline_is_what_recursion_finds(value):
    assert outline(orjson.loads(orjson.dumps(value))) == by_recursion(value)


@pytest.mark.parametrize("core", [b"", b"1"])
async def test_the_deepest_body_that_is_admitted_can_be_written_again(core):
    def nested(depth):
        lists = depth - 1 - len(core)
        return b'{"a":%b%b%b}' % (b"[" * lists, core, b"]" * lists)

    assert orjson.dumps(await decode_body(nested(MAX_DEPTH))) == nested(MAX_DEPTH)
    with pytest.raises(GatewayError, match="nested"):
        await decode_body(nested(MAX_DEPTH + 1))
