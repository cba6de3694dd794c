"""Decides whether llama.cpp runs a model as a text generator, an embedder or a reranker, and with what settings."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf import PoolingType

from qtool.common.errors import InputError, first_line
from qtool.model.pooling import SentencePooling, UnknownStage, compared_tokens, is_embedder
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import load_tokenizer
from qtool.outputs.gguf.families.family import Family, Settings, first_fault
from qtool.outputs.request import Request
from qtool.storage.checkpoint import read_json

SCORE_TENSOR = "cls.output.weight"
_POOLINGS = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_QWEN_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n<Instruct>: Given a web '
    "search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: {document}"
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
"""The prompt that Qwen's rerankers were trained with, from their model card. Their folders may not hold it."""


@dataclass(frozen=True)
class Purpose:
    settings: Settings = field(default_factory=dict)
    """The GGUF settings for pooling and attention, without the architecture prefix. A text generator needs none."""
    compared_tokens: tuple[int, int | None] | None = None
    """The two tokens whose softmax gives a reranker's score for the first. A missing second has a logit of zero."""
    rerank_prompt: str | None = None


def purpose_of(request: Request[Skeleton], family: Family) -> Purpose:
    """Returns the settings that run a model as a generator, embedder or reranker. Refuses what llama.cpp lacks."""
    folder = request.source.folder
    settings = _attention(request, family)
    if compared_tokens(folder) or _is_called_a_reranker(request):
        return _reranker(request, family, settings)
    if is_embedder(folder) or not family.continues_text:
        return Purpose(settings | {"pooling_type": int(pooling_type(folder, family))})
    return Purpose(settings)


def _attention(request: Request[Skeleton], family: Family) -> Settings:
    configs = (request.outline.model.config, family.config)
    stated = {getattr(config, "is_causal", None) for config in configs}
    if not family.continues_text:
        if True in stated:
            raise family.refusal("is_causal = True")
        return {}
    if False not in stated:
        return {}
    kinds = set(getattr(family.config, "layer_types", None) or ()) - {"attention", "full_attention"}
    if kinds or family.context_length < family.config.max_position_embeddings:
        raise family.refusal("is_causal = False with sliding-window or recurrent layers")
    return {"attention.causal": False}


def pooling_type(folder: Path, family: Family) -> PoolingType:
    try:
        pooling = SentencePooling(folder)
    except UnknownStage as unknown:
        raise family.refusal(unknown.what) from unknown
    stage = next((kind for kind in pooling.later_stages if kind not in ("Normalize", "Dropout")), None)
    library = read_optional_json(folder / "config_sentence_transformers.json")
    transformer = read_optional_json(folder / "sentence_bert_config.json")
    faults = {
        f"{' and '.join(pooling.modes)} pooling": "+".join(pooling.modes) not in _POOLINGS,
        f"a {stage} stage after its pooling": stage,
        "pooling that leaves the prompt out (include_prompt)": pooling.settings.get("include_prompt") is False,
        "a prompt before every text (default_prompt_name)": _default_prompt(library),
        "shortened vectors (truncate_dim)": library.get("truncate_dim"),
        "a chat template around every text (modality_config)": "message" in transformer.get("modality_config", ()),
        # llama.cpp's WordPiece lowers the case anyway.
        "do_lower_case": transformer.get("do_lower_case") and family.continues_text,
    }
    if fault := first_fault(faults):
        raise family.refusal(fault)
    return _POOLINGS[pooling.modes[0]]


def _is_called_a_reranker(request: Request[Skeleton]) -> bool:
    """True if a model's name or card says that it reranks. Nothing else tells Qwen's rerankers from its chat models."""
    source = request.source
    if not request.outline.continues_text or is_embedder(source.folder):
        return False
    card = source.folder / "README.md"
    headings = re.findall(r"^# .*", card.read_text("utf-8", "replace"), re.MULTILINE)[:1] if card.exists() else []
    names = [Path(source.adapter or source.name).name, request.origin.name, *headings]
    is_named_so = any(re.search(r"qwen3[\w.-]*reranker", name.lower()) for name in names)
    return is_named_so or request.origin.stated.get("pipeline_tag") == "text-ranking"


def _reranker(request: Request[Skeleton], family: Family, settings: Settings) -> Purpose:
    if family.architecture != "qwen3" or settings:
        raise family.refusal("a relevance score from two of its logits")
    folder = request.source.folder
    skeleton = request.outline
    tokenizer = load_tokenizer(folder, skeleton.model.config, trusted=skeleton.trusted)
    vocabulary = tokenizer.get_vocab()
    stated = compared_tokens(folder)
    if not (stated or {"yes", "no"} <= vocabulary.keys()):
        raise InputError("This reranker's tokenizer has no 'yes' and 'no'. Save it with sentence-transformers first.")
    tokens = stated or (vocabulary["yes"], vocabulary["no"])
    if not all(token is None or 0 <= token < skeleton.vocabulary for token in tokens):
        raise InputError(f"This reranker compares the tokens {tokens}, which its model does not have. Fix its config.")
    own: Settings = {"pooling_type": int(PoolingType.RANK), "classifier.output_labels": ["yes", "no"]}
    return Purpose(own, tokens, _rerank_prompt(folder, tokenizer) if stated else _QWEN_PROMPT)


def _rerank_prompt(folder: Path, tokenizer: Any) -> str:
    """Returns the prompt that sentence-transformers builds for a pair, with {query} and {document} placeholders."""
    instruction = _default_prompt(read_optional_json(folder / "config_sentence_transformers.json"))
    transformer = read_optional_json(folder / "sentence_bert_config.json")
    if not tokenizer.chat_template or "message" not in transformer.get("modality_config", ["message"]):
        pair = tokenizer(f"{instruction}{{query}}", "{document}").input_ids
        return str(tokenizer.decode(pair))
    messages = [{"role": "system", "content": instruction}] if instruction else []
    messages += [{"role": role, "content": f"{{{role}}}"} for role in ("query", "document")]
    options = (transformer.get("processing_kwargs") or {}).get("chat_template") or {}
    try:
        prompt = str(tokenizer.apply_chat_template(messages, **options | {"tokenize": False}))
    except Exception as error:  # a template is the model's own program, and raises what it likes
        raise InputError(f"The chat template fails on a query and a document ({first_line(error)}). Fix it.") from error
    if not ("{query}" in prompt and "{document}" in prompt):
        raise InputError("This reranker's chat template ignores the roles 'query' and 'document'. Fix it.")
    return prompt


def _default_prompt(library: dict[str, Any]) -> str:
    return (library.get("prompts") or {}).get(library.get("default_prompt_name")) or ""


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
