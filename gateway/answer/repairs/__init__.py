"""What is done to an answer between the backend's last token and the client's ending.

A repair is an async function of the `Answer` that awaits only commands. It may deliver more events, unless
`ending.plain` is set. Or it returns a request under which the answer is to go on; all repairs then look
again, so it must pass what it has mended. To add one, write a file here and list it below.
"""

from gateway.answer.machine import Repair
from gateway.answer.repairs.final_answer import answer_in_schema
from gateway.answer.repairs.held_text import recover_held_text

REPAIRS: tuple[Repair, ...] = (answer_in_schema, recover_held_text)
