"""Whether two runs are of one job. What decides the weights is kept apart, since the rest is cheap to do again."""

import hashlib
import json
from pathlib import Path
from typing import Any

from qtool.evaluation.tasks import is_task_file
from qtool.planning.plan import Plan
from qtool.schema.report import Report
from qtool.storage.checkpoint import INDEX_FILES
from qtool.storage.disk import checksum


def weights_fingerprint(plan: Plan, device_type: str | None = None) -> str:
    options, data = plan.options, plan.data
    recipe = plan.recipe.model_dump(exclude={"description", "max_kl"}, exclude_defaults=True)
    settings = [recipe, options.seed, options.bits, options.max_size, options.trust_remote_code]
    settings += [data.own_windows, options.time_limit if plan.distils else None]
    texts = [inputs and inputs.digest for inputs in (data.calibration, data.survey)]
    # A header has every tensor's shape, and in GGUF the types and the tokenizer too.
    headers = [hashlib.sha256(shard.head).hexdigest() for manifest in plan.manifests for shard in manifest.shards]
    device = device_type or plan.execution.device.type
    return _digest([plan.model.source.identity, plan.manifest.layout.name, settings, texts, headers, device])


def finishing_fingerprint(plan: Plan) -> str:
    """Two digests: of the copied files, and of the evaluation with its gate."""
    source, exam, options = plan.model.source, plan.data.exam, plan.options
    files = {file: checksum(source.folder / file) for file in source.side_files if (source.folder / file).exists()}
    tasks = [checksum(Path(task).expanduser()) if is_task_file(task) else task for task in options.tasks]
    asked = [exam.inputs.digest, exam.prompts, tasks, options.task_samples, not plan.data.first_look] if exam else None
    return f"{_digest([files, options.name])}:{_digest([asked, options.no_eval, plan.max_kl])}"


def has_these_weights(earlier: Report, plan: Plan, device_type: str | None = None) -> bool:
    if earlier.run is None:
        return False
    if earlier.run.finishing_fingerprint is None:
        return earlier.run.fingerprint == _fingerprint_of_0_2(earlier, plan, device_type or plan.execution.device.type)
    return earlier.run.fingerprint == weights_fingerprint(plan, device_type)


def is_finished_alike(earlier: Report, plan: Plan) -> bool:
    """For a report with the plan's weights. --no-eval never wipes out an evaluation, nor a failed gate with it."""
    assert earlier.run
    if earlier.private_record is None or earlier.run.finishing_fingerprint is None:
        return False  # before 0.4, the report in the folder held paths and prompts, so it is written again
    before, now = (each.split(":") for each in (earlier.run.finishing_fingerprint, finishing_fingerprint(plan)))
    return before[0] == now[0] and (plan.options.no_eval or before[1] == now[1])


def _fingerprint_of_0_2(earlier: Report, plan: Plan, device_type: str) -> str:
    """As that release took it, over everything, with the report's own record of the evaluation and the gate."""
    assert earlier.run
    options, source = plan.options, plan.model.source
    recorded = {key: earlier.recipe.get(key) for key in ("description", "max_kl")}
    recipe = _as_0_2_had_it(plan.recipe.model_dump()) | recorded | {"two_sided": bool(plan.recipe.two_sided)}
    no_eval = options.no_eval if source.is_bare else earlier.evaluation_text is None
    settings = [recipe, plan.manifest.layout.name, earlier.max_kl, options.seed, device_type, no_eval]
    gguf_type = options.model_dump()["gguf_type"]
    settings += [options.bits, options.max_size, options.shard_size, options.trust_remote_code, gguf_type]
    texts = [inputs and inputs.digest for inputs in (plan.data.calibration, plan.data.survey)]
    texts.append(earlier.evaluation_text.sha256 if earlier.evaluation_text else None)
    uncounted = {*INDEX_FILES, *earlier.left_out}
    files = [file for file in sorted(source.sizes) if not {file, file.partition("/")[0] + "/"} & uncounted]
    identity = source.revision or list(map(source.stamp, files))
    return _digest([earlier.run.versions.get("qtool"), identity, settings, texts])


def _as_0_2_had_it(content: Any) -> Any:
    """A recipe without the keys that came later: where it does not use them, or they only improve a method."""
    if isinstance(content, list):
        return [_as_0_2_had_it(part) for part in content]
    if not isinstance(content, dict):
        return content
    improving = ("guide_windows", "distillation_steps", "own_text")
    later = ("refinements", "kv_cache", "inputs")
    return {
        key: _as_0_2_had_it(value)
        for key, value in content.items()
        if key not in improving and (value or key not in later)
    }


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
