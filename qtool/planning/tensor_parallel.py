"""Whether a plan's result can be spread over the GPUs that the user has named."""

from collections.abc import Mapping

from qtool.common.errors import InputError
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.format import Format
from qtool.outputs import vllm_ranks
from qtool.outputs.loader_rules import LoaderRules


def check_tensor_parallel(layout: LoaderRules, outline: Skeleton, formats: Mapping[str, Format], ranks: int) -> None:
    if "vllm" not in layout.runs_on(outline, formats):
        raise InputError(
            "--tensor-parallel is for vLLM, which would not open this result. Without it, the plan says why."
        )
    if fault := vllm_ranks.fault(outline, formats, ranks):
        counts = ", ".join(map(str, vllm_ranks.possible(outline, formats)))
        sizes = ", ".join(map(str, vllm_ranks.group_sizes(outline, formats, ranks)))
        with_groups = f" For {ranks}, --group-size may be {sizes}." if sizes else ""
        raise InputError(
            f"The model does not split over {ranks} GPUs: {fault}. --tensor-parallel may be {counts}.{with_groups}"
        )
