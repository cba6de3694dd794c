"""Ties a process to the one that started it."""

import os
import sys
import threading


def end_with_the_parent() -> None:
    """Standard input closes when the parent ends, however it ends. An orphan would keep a lock, or a GPU."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
