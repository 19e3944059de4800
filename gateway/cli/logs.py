"""`llama-gateway logs`: what a model's backends have written."""

from urllib.parse import urlencode

from gateway.cli.remote import Remote
from gateway.cli.tables import printable
from gateway.config.settings import Settings


async def show(settings: Settings, url: str | None, model: str, lines: int) -> int:
    answer = await Remote.of(settings, url).ask(f"/admin/logs?{urlencode({'model': model, 'lines': lines})}")
    for log in answer["logs"]:
        heading = f"==> {log['replica']}, pid {log['pid']}, {'running' if log['running'] else 'failed'} <=="
        print(*map(printable, (heading, *log["lines"])), sep="\n")
    if not answer["logs"]:
        print(f"The gateway runs no process of {printable(answer['model'])}, and none has failed.")
    return 0
