"""Compares both models on the tasks of lm-evaluation-harness that the user names."""

from collections.abc import Iterator
from typing import Any

from qtool.common.progress import announce
from qtool.evaluation.check import CheckContext, EvalCheck, Finding, Outputs
from qtool.evaluation.tasks import Answers, Tasks, paired_scores
from qtool.schema.report import Evaluation, TaskScore


class TaskCheck(EvalCheck):
    def __init__(self, context: CheckContext) -> None:
        super().__init__(context)
        self.generates = bool(context.options.tasks)
        if self.generates:
            self._tasks = Tasks(context.options.tasks, context.options.task_samples)

    def generate(self, model: Any) -> Answers:
        announce("Running the tasks.")
        return self._tasks.answers(model, self.context.tokenizer)

    def score(self, expected: Outputs, found: Outputs) -> dict[str, Any]:
        return {"tasks": paired_scores(expected.generated, found.generated)} if self.generates else {}

    def coverage(self, evaluation: Evaluation) -> dict[str, bool]:
        return {"accuracy on a task": bool(evaluation.tasks)} if evaluation.measure == "next token" else {}

    @staticmethod
    def findings(evaluation: Evaluation) -> Iterator[Finding]:
        for score in evaluation.tasks:
            is_clear = score.float - score.quantized > max(0.05, 3 * (score.difference_stderr or 1))
            if is_clear and score.metric.startswith(("acc", "exact_match")):
                yield Finding("degraded", f"{score.task} falls from {score.float:.1%} to {score.quantized:.1%}")

    @staticmethod
    def lines(evaluation: Evaluation) -> dict[str, str]:
        return {"Tasks": "\n".join(map(TaskScore.in_words, evaluation.tasks))}
