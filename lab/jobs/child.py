"""The program that a `Worker`'s process runs."""

import os
import pickle
import signal
import threading
import traceback
from queue import SimpleQueue
from typing import IO

from lab.errors import LabError, first_line
from lab.jobs.worker import WorkerError, receive, send
from lab.progress import Cancelled, Progress

Call = tuple[bytes, threading.Event]


def main() -> None:
    """Answer calls until the parent goes away."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    # Libraries print, so the conversation moves off the standard streams.
    orders, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    calls: SimpleQueue[Call] = SimpleQueue()
    threading.Thread(target=_listen, args=(orders, calls), daemon=True).start()
    while True:
        _answer(*calls.get(), replies)


def _listen(orders: IO[bytes], calls: SimpleQueue[Call]) -> None:
    cancelled = threading.Event()
    for kind, value in receive(orders):
        if kind == "cancel":
            cancelled.set()
        else:
            cancelled = threading.Event()
            calls.put((value, cancelled))
    os._exit(0)


def _answer(call: bytes, cancelled: threading.Event, replies: IO[bytes]) -> None:
    def report(*progress: object) -> None:
        send(replies, "progress", progress)
        if cancelled.is_set():
            raise Cancelled

    try:
        function, args = pickle.loads(call)
        send(replies, "returned", function(*args, Progress(report)))
    except (LabError, Cancelled) as error:
        send(replies, "raised", error)
    except Exception as error:
        traceback.print_exc()
        text = f"The run failed unexpectedly with {type(error).__name__}: {first_line(error)}"
        send(replies, "raised", WorkerError(text))


if __name__ == "__main__":
    main()
