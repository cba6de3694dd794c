"""Checks that the machine has enough disk space and memory for a plan."""

from qtool.common.devices import device_bytes, machine_bytes
from qtool.planning.memory import ESTIMATE_MARGIN
from qtool.planning.plan import Plan
from qtool.storage.disk import free_bytes
from qtool.storage.workspace import Workspace


def shortage(plan: Plan) -> str | None:
    return _of_disk(plan) or _of_memory(plan)


def _of_disk(plan: Plan) -> str | None:
    copied = sum(plan.model.source.sizes[file] for file in plan.model.source.side_files)
    copies = 2 if plan.distils else 1  # a draft comes first
    needed = copied + copies * sum(manifest.output_bytes for manifest in plan.manifests)
    needed += plan.execution.memory.scratch_bytes
    if needed <= (free := free_bytes(plan.output) + Workspace(plan.output).used_bytes):
        return None
    return f"The output needs {needed / 1e6:,.0f} MB and its disk has {free / 1e6:,.0f} MB. Free some, or use -o."


def _of_memory(plan: Plan) -> str | None:
    """Describes a lack of memory on the working device, if it exceeds the estimate's own error."""
    memory = plan.execution.memory
    own = device_bytes(plan.execution.device)
    needed, held = (memory.working_bytes, own) if own else (memory.peak_bytes, machine_bytes())
    if needed <= ESTIMATE_MARGIN * held:
        return None
    options = {
        "lower --seq-len": plan.data.calibration or plan.data.evaluation,
        "pass --no-eval": plan.data.evaluation,
        "use a data-free --method": plan.data.calibration,
        "use another --device" if own else "use a larger machine": True,
    }
    ways = ", or ".join(way for way, helps in options.items() if helps)
    place = f" on {plan.execution.device}" if own else ""
    return f"The run needs about {needed / 1e9:.1f} GB of memory{place}, and there are {held / 1e9:.1f} GB: {ways}."
