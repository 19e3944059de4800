import os
from concurrent.futures import ThreadPoolExecutor

from gateway.telemetry import output


def test_lines_that_find_no_room_are_counted_and_the_rest_arrive_whole(monkeypatch):
    monkeypatch.setattr(output, "CLOSE_SECONDS", 30)
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    lines, dropped = [b"%01000d\n" % at for at in range(3000)], []
    with os.fdopen(reader, "rb") as source, ThreadPoolExecutor(1) as pool:
        with os.fdopen(writer, "w") as stream, output.NonBlockingOutput(stream) as log:
            log.on_drop = dropped.append
            log.writelines(lines)
            reading = pool.submit(source.readlines)
        arrived = reading.result()
    assert dropped and arrived == lines[: len(lines) - sum(dropped)]
