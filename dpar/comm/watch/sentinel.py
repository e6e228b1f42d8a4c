"""A small process on each host that names the first of its ranks to die.

The ranks cannot do that themselves, because launchers kill the survivors at once. This file runs
as a script in a session of its own, and imports only the standard library so as to stay small.
"""

import os
import select
import struct
import sys


def main(record_format: str, *descriptors: str) -> None:
    numbers = [int(descriptor) for descriptor in descriptors]
    journals = dict(zip(numbers[::2], numbers[1::2], strict=True))

    # epoll lists sockets in the order in which they closed, however late this process wakes.
    poller = select.epoll()
    for lifeline in journals:
        poller.register(lifeline, select.EPOLLIN)
    first, _ = poller.poll()[0]

    record = struct.Struct(record_format)
    records = {
        lifeline: record.unpack(os.pread(journal, record.size, 0))
        for lifeline, journal in journals.items()
    }
    if any(settled for settled, *_ in records.values()):
        return
    _, step, *texts = records[first]
    name, collective = (text.rstrip(b"\0").decode(errors="replace") for text in texts)
    sys.stderr.write(
        f"dpar: {name} was killed{f' in step {step}' if step else ''}, the first on its host. "
        f"Its last collective was {collective}.\n"
        "A signal, a crash or the out-of-memory killer ended it: see the launcher's report and "
        "dmesg.\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
