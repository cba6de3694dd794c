"""Makes a worker process exit when its parent does, since an orphan would keep a lock or a GPU."""

import os
import sys
import threading


def end_with_the_parent() -> None:
    """Starts a thread that ends this process when standard input closes, as it does however the parent ends."""

    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
