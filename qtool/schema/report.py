"""What a run planned, measured and wrote, and what `verify` found. The field names are the JSON keys."""

import builtins
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from qtool.common.errors import InputError
from qtool.common.redaction import redacted
from qtool.common.validation import read_text, validated
from qtool.storage.checkpoint import JSON_LIMIT_BYTES, read_json
from qtool.storage.side_files import REPORT_FILE

SCHEMA = 1
PRIVATE = "(private)"
"""In the folder's own copy of a report, it stands for a local path."""

STEADY_PREDICTIONS = 500
"""With fewer, a share or a percentile hangs on a handful of them."""

_BLANK_SEAL = "0" * 64


class Record(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    def to_json(self) -> str:
        return redacted(json.dumps(self.model_dump(), indent=2))  # ASCII, so that no locale can garble it


class Versioned(Record):
    """What a command prints with --json."""

    ok: bool = True
    schema_version: int = Field(default=SCHEMA, alias="schema")


class TensorEntry(Record):
    name: str
    shape: list[int]
    quantized: bool
    scheme: str | None
    reason: str | None
    """Why it stayed float."""
    note: str | None = None
    """What the method did to it."""
    weight_error: float | None = None
    """Relative. Measured for a bare weights file, which has no outputs to compare."""
    parts: list["TensorEntry"] = Field(default_factory=list)
    """The model's own tensors, where transformers splits, joins or unstacks this one."""


class TextEntry(Record):
    file: str | None
    """None for the built-in text."""
    tokens: int
    windows: int
    length: int
    sha256: str
    """Of the windows' token ids."""
    general_windows: int = 0
    """Of the built-in text, beside the user's `windows`."""
    rows: int | None = None
    """Of a table, or the files of a folder."""
    column: str | None = None
    description: str | None = None
    first_sample: str | None = None
    """Its start, as the model sees it. Only in a plan: a finished report is published, and the data may be private."""


class ErrorEntry(Record):
    name: str
    error: float | None


class Bin(Record):
    low: float
    high: float
    count: int


class Choice(Record):
    id: int
    token: str
    probability: float


class Passage(Record):
    text: str
    continuation: str
    """How the text really goes on from where the models differ."""
    kl: float
    choices: list[Choice]
    """What the float model and the quantized one most expect next, for a model that continues text."""


Grade = Literal["lossless", "close", "degraded", "broken", "unjudged"]
Fault = Literal["loop", "empty", "no stop", "no answer"]


class Reply(Record):
    """Greedy. For a model that takes sound, `prompt` names the file and the replies are transcripts."""

    prompt: str
    float: str
    quantized: str
    faults: list[Fault] = Field(default_factory=list)
    """Of the quantized model's reply, where the float model's is free of them."""
    thinking_tokens: list[int] | None = None
    """The float model's and the quantized one's, where both thought and then answered."""


class Domain(Record):
    kl: float | None
    kl_stderr: float | None
    kl_p99: float | None
    top1: float
    tokens: int
    grade: Grade = "unjudged"

    @property
    def is_measured_well(self) -> bool:
        return self.tokens >= STEADY_PREDICTIONS


class ToolCalls(Record):
    """Counts of right replies to the built-in requests."""

    cases: int
    float: int
    quantized: int
    float_calls: int
    """Among the requests that need a tool."""
    quantized_calls: int
    failure: Reply | None = None
    """One request that only the float model got right."""


class Thoughts(Record):
    """What one model does along the built-in written thoughts."""

    ends: float
    """The mean chance that it has stopped thinking by a thought's end."""
    tokens: float
    """The mean length at which it stops, or else the thought's whole length."""
    answers: int
    """How often it then gives the thought's result."""


class Thinking(Record):
    cases: int
    float: Thoughts
    quantized: Thoughts


class TaskScore(Record):
    task: str
    metric: str
    samples: int
    float: builtins.float
    quantized: builtins.float
    difference_stderr: builtins.float | None
    """Of the paired differences."""
    flipped: builtins.float
    """The share of samples whose score changed, either way."""

    def in_words(self) -> str:
        stderr = "" if self.difference_stderr is None else f" +/- {self.difference_stderr:.3f}"
        change = f"{self.float:.3f} to {self.quantized:.3f}, a change of {self.quantized - self.float:+.3f}{stderr}"
        return f"{self.task} ({self.metric}): {change}; {self.flipped:.1%} of {self.samples} answers flipped"


class Evaluation(Record):
    """How far a quantized model is from its float source. A figure that is not finite is None."""

    model_config = ConfigDict(extra="allow")  # an added check brings its own keys

    measure: str = "next token"
    """What the KL and the agreement are taken over: that, "logits" or "embeddings"."""
    kl: float | None
    kl_stderr: float | None
    kl_median: float | None
    kl_p99: float | None
    top1: float
    ppl: float | None
    float_ppl: float | None
    cosine: float | None = None
    tokens: int
    layers: list[ErrorEntry]
    blocks: list[ErrorEntry]
    kl_histogram: list[Bin] = Field(default_factory=list)
    passages: list[Passage] = Field(default_factory=list)
    neighbour_overlap: float | None = None
    word_error: float | None = None
    """Against the float model's transcripts."""
    grade: Grade | None = None
    """None only in a report of 0.1 or 0.2."""
    meaning: str | None = None
    next_step: str | None = None
    replies: list[Reply] = Field(default_factory=list)
    reply_faults: dict[Fault, int] = Field(default_factory=dict)
    replies_left_out: str | None = None
    """Why there are none."""
    tasks: list[TaskScore] = Field(default_factory=list)
    domains: dict[str, Domain] = Field(default_factory=dict)
    """Where the built-in text was used."""
    tool_calls: ToolCalls | None = None
    thinking: Thinking | None = None
    checked: list[str] = Field(default_factory=list)
    not_checked: list[str] = Field(default_factory=list)


class Run(Record):
    device: str
    calibration_dtype: str | None
    cpu_path: str | None = None
    micro_batch_tokens: int | None = None
    threads: int
    processes: int = 1
    seconds: float
    versions: dict[str, str]
    fingerprint: str
    """Of all that decides the weights."""
    finishing_fingerprint: str | None = None
    """Of the rest: the evaluation, the gate and the copied files."""
    notes: list[str] = Field(default_factory=list)
    """Those of the report's notes that tell of the rounding, and so outlive a new evaluation."""
    distillation_steps: int | None = None
    """As taken."""
    least_expert_tokens: int | None = None
    """For a mixture, the calibration tokens that reached its least-used expert."""


class Claim(Record):
    text: str
    basis: Literal["tested", "source"]
    """Whether one of qtool's tests covers it, or it was read from the loader's source."""


class RunsOn(Record):
    command: str | None = None
    min_compute_capability: float | None = None
    max_compute_capability: float | None = None
    max_tensor_parallel: int | None = None
    claims: list[Claim]


class Fit(Record):
    """The memory to run one sequence of `context` tokens in the format's first loader."""

    loader: str
    context: int
    weights_bytes: int
    cache_bytes: int
    overhead_bytes: int
    total_bytes: int
    experts_bytes: int | None = None
    """The part of a mixture's weights that is its routed experts."""
    experts_on_cpu_command: str | None = None


class Variant(Record):
    """One model of a set. Its other keys mean what a report's do."""

    name: str
    files: list[str]
    ok: bool
    failure: str | None
    output_bytes: int
    bits_per_weight: float
    running_command: str | None
    runs_on: dict[str, RunsOn]
    fit: Fit | None = None
    evaluation: Evaluation | None
    tensors: list[TensorEntry]


_OWN_TO_A_VARIANT = [key for key in Variant.model_fields if key not in ("name", "files")]


class Report(Versioned):
    failure: str | None = None
    source: str
    revision: str | None
    adapter: str | None = None
    adapter_revision: str | None = None
    output: str
    method: str
    format: str
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    expected_peak_memory_bytes: int
    expected_seconds: int | None = None
    """In a plan, for a dense language model on this machine's CPU."""
    max_kl: float
    gate: Literal["grade", "max_kl"] = "max_kl"
    """What decides `ok`. With "grade", `max_kl` is the KL above which a model is broken."""
    seed: int
    loading_code: str
    running_command: str | None = None
    in_memory: dict[str, str] = Field(default_factory=dict)
    """For each loader, whether it keeps the weights packed."""
    runs_on: dict[str, RunsOn] = Field(default_factory=dict)
    """By each loader that opens the result."""
    fit: Fit | None = None
    """For a language model that continues text."""
    command: str | None = None
    page: str | None = None
    """The HTML page that has everything: the folder's own, or a private one where that leaves something out."""
    private_record: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")] | None = None
    """The name under which the machine that made the folder keeps the whole report."""
    notes: list[str]
    recipe: dict[str, Any]
    calibration_text: TextEntry | None
    evaluation_text: TextEntry | None
    evaluation: Evaluation | None = None
    run: Run | None = None
    """None in a plan."""
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of every other file in the folder."""
    seal: str | None = None
    """The SHA-256 of this report's own text, with zeros in this place. It shows damage, and is no signature."""
    left_out: dict[str, str]
    """Files of the source that were not copied, and why."""
    variants: list[Variant] = Field(default_factory=list)
    """Of a set. `ok` and `output_bytes` then cover them all, and the other keys are the first one's."""
    tensors: list[TensorEntry]

    @classmethod
    def of_a_set(cls, reports: Sequence["Report"], files: Mapping[str, list[str]]) -> "Report":
        """`files` has the weight files of each variant, by its name."""
        variants = [
            Variant(name=name, files=own_files, **{key: getattr(report, key) for key in _OWN_TO_A_VARIANT})
            for report, (name, own_files) in zip(reports, files.items(), strict=True)
        ]
        whole = {
            "variants": variants,
            "ok": all(variant.ok for variant in variants),
            "failure": " ".join(f"{each.name}: {each.failure}" for each in variants if each.failure) or None,
            "output_bytes": sum(variant.output_bytes for variant in variants),
            "notes": list(dict.fromkeys(note for report in reports for note in report.notes)),
        }
        return reports[0].model_copy(update=whole)

    def by_variant(self) -> dict[str | None, "Report"]:
        """The report that each model of a set would have alone. A single model has no name here."""
        alone: dict[str | None, Report] = {
            each.name: self.model_copy(update={key: getattr(each, key) for key in _OWN_TO_A_VARIANT} | {"variants": []})
            for each in self.variants
        }
        return alone or {None: self}

    @property
    def stored_tensors(self) -> list[TensorEntry]:
        """As the output has them."""
        return list({part.name: part for entry in self.tensors for part in entry.parts or [entry]}.values())


class Check(Record):
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


class Verdict(Versioned):
    folder: str
    checks: list[Check]
    evaluation: Evaluation | None
    variants: dict[str, Evaluation | None] = Field(default_factory=dict)
    """The evaluation of each model of a set."""


class Standing(Record):
    folder: str
    error: str | None = None
    """Why it could not be scored."""
    format: str | None = None
    scheme: str | None = None
    """The type of a GGUF file, or else the number format of most layers."""
    method: str | None = None
    output_bytes: int = 0
    kl: float | None = None
    kl_stderr: float | None = None
    top1: float | None = None
    ppl: float | None = None
    kl_p99: float | None = None
    grade: Grade | None = None
    replies: list[Reply] = Field(default_factory=list)
    tasks: list[TaskScore] = Field(default_factory=list)
    domains: dict[str, Domain] = Field(default_factory=dict)
    tool_calls: ToolCalls | None = None
    best_for_size: bool = False
    """No other folder is both as small and as close to the float model."""


class Ranking(Versioned):
    against: str
    measured_on: str | None
    folders: list[Standing]
    page: str | None = None


def read_report(folder: Path) -> Report:
    path = folder / REPORT_FILE
    content = read_json(path)
    if isinstance(content.get("schema"), int) and content["schema"] > SCHEMA:
        raise InputError(f"{path} has schema {content['schema']}, from a later qtool. Upgrade qtool to read it.")
    return validated(Report, content, f"{path} is not a whole qtool report")


def write_report(report: Report, folder: Path) -> None:
    report.seal = _BLANK_SEAL
    report.seal = _digest(report.to_json())
    (folder / REPORT_FILE).write_text(report.to_json() + "\n", encoding="utf-8")


def seal_holds(report: Report, folder: Path) -> bool:
    if report.seal is None:
        return report.run is not None and report.run.versions.get("qtool") == "0.1.0"  # which had no seal
    text = read_text(folder / REPORT_FILE, "report", JSON_LIMIT_BYTES)
    return text.endswith("\n") and _digest(text[:-1].replace(report.seal, _BLANK_SEAL)) == report.seal


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
