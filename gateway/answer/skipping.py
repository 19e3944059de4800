"""The patterns by which a relay knows, without parsing an event, that it may pass it on."""

import re
from typing import NamedTuple


class Patterns(NamedTuple):
    usual: re.Pattern[bytes]  # matches one whole event that needs no reading. It only saves time
    notable: re.Pattern[bytes]  # is found in every event that needs reading


def usual_event(delta: bytes) -> re.Pattern[bytes]:
    """A chat's token as llama-server spells it. Matching that takes a third of the time of a search."""
    return re.compile(
        rb'data: \{"choices":\[\{"finish_reason":null,"index":0,"delta":\{"%b\}\}\],[^{]*\}\n\n' % delta
    )


USUAL_TOKEN = usual_event(rb'(?:reasoning_)?content":"[^"]*+"')
