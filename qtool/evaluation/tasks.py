"""Tasks of lm-evaluation-harness, scored on both models and compared sample by sample."""

import io
import math
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from qtool.common.errors import InputError, MachineError, first_line, raise_if_out_of_memory, suggestion
from qtool.numeric.products import FastProducts
from qtool.schema.report import TaskScore

Answers = dict[tuple[str, str], dict[int, float]]
"""By task and metric: the score of each sample."""

_BATCH_SIZE = 8
_TOTALS = ("perplexity", "bits_per_byte")
"""Metrics that are no mean of their samples' values."""


@dataclass(frozen=True)
class Tasks:
    manager: Any
    specs: list[Any]
    limit: int | None

    @classmethod
    def of(cls, names: Sequence[str], limit: int | None) -> "Tasks":
        """Each is the harness's name for a task, or a task's YAML file. Their data is loaded here, to fail early."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise InputError("--tasks needs lm-eval. In qtool's folder, run `pip install '.[tasks]'`.") from error
        manager = TaskManager(include_defaults=not all(map(is_task_file, names)))
        specs = []
        for name in names:
            spec = str(Path(name).expanduser().resolve()) if is_task_file(name) else name.lower()
            if is_task_file(name) and not Path(spec).is_file():
                raise InputError(f"There is no task file {name}. Check the path.")
            if not is_task_file(name):
                known = {task.lower(): task for task in manager.all_tasks}
                if spec not in known:
                    raise InputError(f"Unknown task '{name}'.{suggestion(spec, known)} `lm-eval ls tasks` lists them.")
                spec = known[spec]
            _check_loads(manager, spec)
            specs.append(spec)
        return cls(manager, specs, limit)

    def answers(self, model: Any, tokenizer: Any) -> Answers:
        from lm_eval import evaluate
        from lm_eval.models.huggingface import HFLM

        with FastProducts(), redirect_stderr(io.StringIO()):  # the harness draws bars of its own
            harness = HFLM(model, tokenizer=tokenizer, batch_size=_BATCH_SIZE)
            loaded = self.manager.load(self.specs)
            for task in loaded["tasks"].values():
                task.set_fewshot_seed(0)  # so that both models see the same examples
            results = evaluate(harness, loaded, limit=self.limit, bootstrap_iters=0, log_samples=True)
        answers: Answers = {}
        for task, samples in results["samples"].items():
            for sample in samples:
                for metric in sample["metrics"]:
                    if isinstance(sample[metric], Real) and not metric.endswith(_TOTALS):
                        name = metric if sample["filter"] == "none" else f"{metric}, {sample['filter']}"
                        answers.setdefault((task, name), {})[sample["doc_id"]] = float(sample[metric])
        return answers


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def paired_scores(expected: Answers, found: Answers) -> list[TaskScore]:
    scores = []
    for (task, metric), by_sample in expected.items():
        changes = [found[task, metric][sample] - score for sample, score in by_sample.items()]
        scores.append(
            TaskScore(
                task=task,
                metric=metric,
                samples=len(changes),
                float=fmean(by_sample.values()),
                quantized=fmean(found[task, metric].values()),
                difference_stderr=stdev(changes) / math.sqrt(len(changes)) if len(changes) > 1 else None,
                flipped=fmean(change != 0 for change in changes),
            )
        )
    return scores


def _check_loads(manager: Any, spec: str) -> None:
    try:
        tasks = manager.load([spec])["tasks"].values()
    except ConnectionError as error:
        raise MachineError(f"Cannot fetch the data of {spec} ({first_line(error)}). Give a local task file.") from error
    except Exception as error:  # a task is the harness's own program, and raises what it likes
        raise_if_out_of_memory(error)
        raise InputError(f"Cannot load the task {spec} ({first_line(error)[:200]}). Check it and its data.") from error
    for task in tasks:
        if task.OUTPUT_TYPE == "loglikelihood_rolling":
            raise InputError(f"{spec} measures perplexity, and has no answers to pair. Give its text with --eval.")
        if getattr(task, "UNSAFE_CODE", False):
            raise InputError(f"{spec} runs code that the model writes, which qtool does not do. Use lm-eval itself.")
