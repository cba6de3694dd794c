"""Checks that the output folder may be written."""

import os
from pathlib import Path

from qtool.common.errors import InputError, MachineError
from qtool.schema.options import QuantizeOptions
from qtool.schema.report import Report, read_report
from qtool.storage.disk import nearest_existing
from qtool.storage.side_files import REPORT_FILE


def earlier_result(source: str | Path, options: QuantizeOptions) -> Report | None:
    """Returns the report of an earlier result in the output folder, or None if it is free. Refuses anything else."""
    output = options.output.resolve()
    models = (Path(name).expanduser() for name in (source, options.adapter) if name)
    given = options.template, options.stats, options.imatrix
    for path in filter(None, (*models, options.recipe, options.calib, options.eval, options.prompts, *given)):
        if path.exists() and path.resolve().is_relative_to(output):
            raise InputError(f"The output {output} is, or holds, the input {path}. Choose another folder with -o.")
    existing = nearest_existing(output)
    if not existing.is_dir():
        raise InputError(f"{existing} is a file, so {output} cannot be the output folder. Choose another with -o.")
    if Path.cwd().is_relative_to(output) or os.path.ismount(output):
        raise InputError(
            f"{output} is the working directory, above it, or a mount point, so it cannot be replaced by a rename. "
            "Choose a folder inside it with -o."
        )
    if not os.access(parent := nearest_existing(output.parent), os.W_OK):
        raise MachineError(f"There is no permission to write in {parent}. Choose another folder with -o.")
    if existing != output or not any(output.iterdir()):
        return None
    if not (output / REPORT_FILE).is_file():
        raise InputError(
            f"{output} holds files that qtool did not write, and qtool never replaces those. "
            "Choose another folder with -o, or empty this one."
        )
    try:
        return read_report(output)
    except InputError as error:
        raise InputError(f"{error} qtool will not replace {output}: remove it, or choose another with -o.") from error
