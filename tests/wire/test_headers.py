from urllib.parse import unquote

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.wire.headers import MAX_LIST, header_list


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.builds(str.__mul__, st.text(min_size=1), st.sampled_from([1, 1, 40, 2000])), min_size=1))
def test_a_list_is_short_plain_and_never_cut_inside_an_item(items):
    header = header_list(items)
    assert len(header) <= MAX_LIST + 5 and header.isascii() and header.isprintable()
    listed = [unquote(each) for each in header.split(", ")]
    assert listed == items or listed == [*items[: len(listed) - 1], "..."]
