import sys
from pathlib import Path

# `python -m` looks in the working directory first, where a torch.py or a yaml/ may lie.
if sys.path and Path(sys.path[0]) == Path.cwd():
    del sys.path[0]

from qtool.cli import main

main()
