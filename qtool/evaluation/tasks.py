"""Runs tasks of lm-evaluation-harness on both models, and compares them sample by sample."""

import io
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from numbers import Real
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
import torch
import yaml

from qtool.common.errors import InputError, MachineError, first_line, raise_if_out_of_memory, suggestion
from qtool.numeric.products import FastProducts
from qtool.schema.report import TaskScore

_LEFT_OUT = ("perplexity", "bits_per_byte")


class Answered(NamedTuple):
    """One model's result on one metric of a task or a group."""

    score: float  # as lm-eval aggregates it
    samples: dict[object, object]
    """Each sample's value. That is a number, or for a metric such as MCC a label with its prediction."""


Answers = dict[tuple[str, str], Answered]  # by task and metric


class Tasks:
    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        """Finds lm-eval tasks by name or YAML file, and loads their data now so that errors show early."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise InputError("--tasks needs lm-eval. In qtool's folder, run `pip install '.[tasks]'`.") from error
        # The harness finds a group only by its name, in a folder that it has indexed.
        groups = {name: group for name in names if is_task_file(name) and (group := _group_in(Path(name).expanduser()))}
        folders = [str(Path(name).expanduser().parent) for name in groups]
        manager = TaskManager(include_path=folders or None, include_defaults=not all(map(is_task_file, names)))
        known = {task.lower(): task for task in manager.all_tasks}
        specs = []
        for name in names:
            if is_task_file(name):
                if not (file := Path(name).expanduser().resolve()).is_file():
                    raise InputError(f"There is no task file {name}. Check the path.")
                specs.append(groups.get(name, str(file)))
            elif name.lower() in known:
                specs.append(known[name.lower()])
            else:
                hint = suggestion(name.lower(), known)
                raise InputError(f"Unknown task '{name}'.{hint} `lm-eval ls tasks` lists them.")
            _check_loads(manager, specs[-1])
        self.manager = manager
        self.specs = specs
        self.limit = limit

    def answers(self, model: Any, tokenizer: Any) -> Answers:
        from lm_eval import evaluate

        from qtool.evaluation.harness import BoundedHarness

        # The harness draws bars of its own.
        with FastProducts(), redirect_stderr(io.StringIO()), torch.no_grad(), _seeded():
            loaded = self.manager.load(self.specs)
            for task in loaded["tasks"].values():
                task.set_fewshot_seed(0)  # so that both models see the same examples
            harness = BoundedHarness(model, tokenizer)
            results = evaluate(harness, loaded, limit=self.limit, bootstrap_iters=0, log_samples=True)
        answers: Answers = {}
        for name in (*results.get("groups", ()), *results["samples"]):
            for key, score in results["results"][name].items():
                metric, _, used_filter = key.partition(",")
                samples = _samples(results, name, metric, used_filter)
                if samples and isinstance(score, Real) and not metric.endswith(_LEFT_OUT):
                    label = metric if used_filter == "none" else f"{metric}, {used_filter}"
                    answers[name, label] = Answered(float(score), samples)
        return answers


@contextmanager
def _seeded() -> Iterator[None]:
    """Gives both models the same random draws, for a task that samples or shuffles, and then restores the caller's."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    with torch.random.fork_rng():
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _samples(results: Any, name: str, metric: str, used_filter: str) -> dict[object, object]:
    """Returns the values of a task's samples, or of those of all the tasks in a group."""
    found: dict[object, object] = {}
    for member in results["group_subtasks"].get(name) or ():
        found |= _samples(results, member, metric, used_filter)
    for each in results["samples"].get(name, ()):
        if each["filter"] == used_filter and metric in each["metrics"]:
            found[name, each["doc_id"]] = each[metric]
    return found


def is_task_file(name: str) -> bool:
    return name.lower().endswith((".yaml", ".yml"))


def paired_scores(expected: Answers, found: Answers) -> list[TaskScore]:
    return [_paired_score(task, metric, before, found[task, metric]) for (task, metric), before in expected.items()]


def _paired_score(task: str, metric: str, before: Answered, after: Answered) -> TaskScore:
    pairs: list[Any] = [(value, after.samples[sample]) for sample, value in before.samples.items()]
    changes = [float(new) - float(old) for old, new in pairs if isinstance(old, Real)]
    return TaskScore(
        task=task,
        metric=metric,
        samples=len(pairs),
        float=before.score,
        quantized=after.score,
        difference_stderr=stdev(changes) / math.sqrt(len(changes)) if len(changes) > 1 else None,
        flipped=fmean(repr(old) != repr(new) for old, new in pairs),
    )


def _group_in(file: Path) -> str | None:
    """Returns the name of the group that a task file defines. A faulty file is left for the harness to refuse."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        settings = yaml.load(file.read_bytes(), yaml.BaseLoader)
        return settings["group"] if isinstance(settings["task"], list) else None
    return None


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
