"""Hashes a job's inputs, to recognize a finished result. The weights are hashed apart: the rest is cheap to redo."""

import hashlib
import json
from pathlib import Path

from qtool.evaluation.tasks import is_task_file
from qtool.planning.plan import Plan
from qtool.schema.report import Report
from qtool.storage.disk import checksum


def weights_fingerprint(plan: Plan, device_type: str | None = None) -> str:
    options = plan.options
    data = plan.data
    recipe = plan.recipe.model_dump(exclude={"description", "max_kl"}, exclude_defaults=True)
    settings = [recipe, options.seed, options.bits, options.max_size, options.trust_remote_code]
    settings += [data.own_windows, options.time_limit if plan.distils else None]
    settings += [options.fit, options.context] if options.fit else []
    texts = [inputs and inputs.digest for inputs in (data.calibration, data.sensitivity_data)]
    texts += [data.statistics.entry.sha256] if data.statistics else []
    # A header has every tensor's shape, and in GGUF the types and the tokenizer too.
    headers = [hashlib.sha256(shard.head).hexdigest() for manifest in plan.manifests for shard in manifest.shards]
    device = device_type or plan.execution.device.type
    return _digest([plan.model.source.identity, plan.manifest.layout.name, settings, texts, headers, device])


def finishing_fingerprint(plan: Plan) -> str:
    """Returns two digests: of the copied files, and of the evaluation with its gate."""
    source = plan.model.source
    suite = plan.data.suite
    options = plan.options
    files = {file: checksum(source.folder / file) for file in source.side_files if (source.folder / file).exists()}
    tasks = [checksum(Path(task).expanduser()) if is_task_file(task) else task for task in options.tasks]
    put = [suite.inputs.digest, *(check.identity for check in suite.checks.values())] if suite else None
    asked = [*put, tasks, options.task_samples, not plan.data.first_look] if put else None
    said = [files, options.name, *([options.context] if options.context else [])]
    return f"{_digest(said)}:{_digest([asked, options.no_eval, plan.max_kl])}"


def has_these_weights(earlier: Report, plan: Plan, device_type: str | None = None) -> bool:
    return earlier.run is not None and earlier.run.fingerprint == weights_fingerprint(plan, device_type)


def is_finished_alike(earlier: Report, plan: Plan) -> bool:
    """True if an earlier result has the plan's side files and evaluation. --no-eval keeps any evaluation or gate."""
    assert earlier.run
    if earlier.private_record is None or earlier.run.finishing_fingerprint is None:
        return False  # before 0.4, the report in the folder held paths and prompts, so it is written again
    before, now = (each.split(":") for each in (earlier.run.finishing_fingerprint, finishing_fingerprint(plan)))
    return before[0] == now[0] and (plan.options.no_eval or before[1] == now[1])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
