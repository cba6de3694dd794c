"""Runs of the command line in real processes, forked from one that has done the imports, with faults put in."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["qtool.cli", "qtool.jobs.quantize.run", "qtool.numeric.kernels.on_cpu", "transformers.models.llama.modeling_llama"]
)
_WRITES = ("open", "os.mkdir", "os.rename", "shutil.copyfile")
_REMOVALS = ("os.remove", "os.rmdir")


class Run:
    """`fault` strikes at the `at`-th change below `place`, or at the first whose `path` or `path>new name` ends so."""

    def __init__(self, arguments, place, fault=None, at=None):
        self._log, self._changes = place.with_suffix(f".{id(self)}.log"), _CONTEXT.Value("i", 0, lock=False)
        words = [str(argument) for argument in arguments]
        self.process = _CONTEXT.Process(target=_run, args=(words, str(place), fault, at, self._changes, self._log))
        self.process.start()

    def finish(self):
        self.process.join(300)
        self.code, self.changes = self.process.exitcode, self._changes.value
        self.said = self._log.read_text() if self._log.exists() else ""
        return self


def _run(arguments, place, fault, at, changes, log):
    from qtool import cli

    struck = []

    def watch(event, details):
        if event not in _WRITES + _REMOVALS or (event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        if not (paths := [str(path) for path in details[:2] if str(path).startswith(place)]):
            return
        changes.value += 1
        name = ">".join([paths[0], *map(os.path.basename, paths[1:])])
        if not struck and (changes.value == at or (isinstance(at, str) and name.endswith(at))):
            struck.append(True)
            if isinstance(fault, signal.Signals):
                signal.raise_signal(fault)
        if struck and fault == "full disk" and event in _WRITES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if struck and fault == "short writes":
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs inherit it ignored
    sys.argv = ["qtool", *arguments]
    with log.open("w", buffering=1) as said, redirect_stdout(said), redirect_stderr(said):
        sys.addaudithook(watch)
        cli.main()
