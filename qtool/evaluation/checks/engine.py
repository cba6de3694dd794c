"""Reports the engine check, which `jobs/engine_check.py` runs once a model has been graded."""

from qtool.common.loader_titles import loader_title
from qtool.evaluation.check import EvalCheck
from qtool.schema.report import EngineRun, Evaluation


class EngineLines(EvalCheck):
    public_keys = ("engine", "engine_left_out", "engine_failure", "graded_predictions")

    @staticmethod
    def lines(evaluation: Evaluation) -> dict[str, str]:
        if evaluation.engine_failure or not (engine := evaluation.engine):
            return {"Engine": evaluation.engine_failure or evaluation.engine_left_out or ""}
        return {"Engine": agreement_in_words(engine)}


def agreement_in_words(engine: EngineRun) -> str:
    agreement = f"gives the graded tokens, and the graded predictions within a KL of {engine.kl:.2g}"
    speed = f"{engine.tokens_per_second:.3g} tokens a second"
    return f"{loader_title(engine.name)} {engine.version} {agreement}, at {speed}"
