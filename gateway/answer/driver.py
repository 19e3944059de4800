"""Carries out the commands of an answer's state machine."""

from functools import partial
from typing import Any, TypeVar

import orjson

from gateway.answer.attempt import Ending
from gateway.answer.commands import Ask, Check, Command, Generate, OnBackend, Steps
from gateway.checks.checker import Checker
from gateway.request.leasing.channel import Channel
from gateway.request.leasing.failover import Failover

T = TypeVar("T")


class Driver:
    def __init__(self, failover: Failover, checker: Checker) -> None:
        self._failover, self._checker = failover, checker

    async def run(self, steps: Steps[T], channel: Channel | None = None) -> T:
        """What a command raises is raised in the step that awaits it, a cancellation too."""
        resume = partial(steps.send, None)
        while True:
            try:
                command = resume()
            except StopIteration as ended:
                if channel and isinstance(ended.value, Ending):
                    channel.usage = ended.value.usage
                result: T = ended.value
                return result
            finally:
                del resume  # an error in it would refer back to this frame, and so keep the request alive
            try:
                resume = partial(steps.send, await self._perform(command, channel))
            except BaseException as error:
                resume = partial(steps.throw, error)

    def _perform(self, command: Command[Any], channel: Channel | None) -> Any:
        match command:
            case OnBackend(request, tries, steps, metered):
                return self._failover.attempt(
                    request, tries, lambda lease, channel: self.run(steps(lease), channel), metered
                )
            case Generate(path, body, reader) if channel:
                return channel.send("POST", path, orjson.dumps(body), reader)
            case Ask(path, body) if channel:
                return channel.ask(path, body)
            case Check(call):
                return call(self._checker)
        raise RuntimeError(f"{type(command).__name__} needs a lease")
