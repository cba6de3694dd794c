"""The registry of engines, by the name of the layout that each one runs."""

from typing import TYPE_CHECKING

from qtool.common.registry import Registry

if TYPE_CHECKING:
    from qtool.evaluation.engines.engine import Engine

ENGINES: "Registry[type[Engine]]" = Registry(
    {
        "gguf": "qtool.evaluation.engines.in_llama_cpp:LlamaServer",
        "mlx": "qtool.evaluation.engines.in_mlx:MlxLmProcess",
    }
)


def engine_for(layout: str) -> "type[Engine] | None":
    return ENGINES.get(layout)
