"""Lets a separate worker write one weight file of a data-free job, which the main run then adopts."""

import tempfile
from pathlib import Path

from qtool.common.errors import machine_faults
from qtool.jobs.quantize.journal import Output
from qtool.jobs.quantize.settle import with_ties_compared
from qtool.jobs.quantize.writing import write_what_is_left
from qtool.methods.log import Log
from qtool.planning.destination import earlier_result
from qtool.planning.fingerprints import has_these_weights, weights_fingerprint
from qtool.planning.plan import plan_job
from qtool.schema.options import QuantizeOptions
from qtool.storage.shards import ShardWriter
from qtool.storage.workspace import Workspace


@machine_faults()
def write_shard(source: str, options: QuantizeOptions, index: int) -> None:
    """Writes one shard. It needs no lock: the file appears by a rename, under the fingerprint of its job."""
    earlier = earlier_result(source, options)
    planned = plan_job(source, options)
    fingerprint = weights_fingerprint(planned)
    if earlier and (not options.overwrite or has_these_weights(earlier, planned)):
        return
    plan = with_ties_compared(planned)
    delivered = Workspace(plan.output).delivered / fingerprint
    if index < len(plan.manifest.shards) and not (delivered / (shard := plan.manifest.shards[index]).file).exists():
        delivered.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=delivered) as draft:
            writer = ShardWriter(Path(draft), plan.manifest.specs, [shard])
            write_what_is_left(Output(plan.manifest, writer, Log()), plan.pipeline, plan.execution.device)
            writer.flush()
            Path(draft, shard.file).replace(delivered / shard.file)
