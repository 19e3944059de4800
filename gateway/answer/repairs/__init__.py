"""What is done to an answer between the backend's last token and the client's ending.

A repair is an async function of the `Answer` that awaits only commands. It may deliver more events, unless
`ending.plain` is set. Or it returns a request under which the answer is to go on; all repairs then look
again, so it must pass what it has mended. To add one, write a file here and list it below.
"""

from gateway.answer.machine import Repair
from gateway.answer.repairs.empty_turn import go_on_after_thought
from gateway.answer.repairs.final_answer import answer_in_schema
from gateway.answer.repairs.held_text import recover_held_text
from gateway.answer.repairs.loop import drop_repeated_calls, leave_loop
from gateway.answer.repairs.misplaced_call import make_call
from gateway.answer.repairs.quoted_call import unmake_call
from gateway.answer.repairs.unparsed import recover_unparsed

REPAIRS: tuple[Repair, ...] = (
    recover_unparsed,
    unmake_call,
    make_call,
    leave_loop,
    drop_repeated_calls,
    go_on_after_thought,
    answer_in_schema,
    recover_held_text,
)
