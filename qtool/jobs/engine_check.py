"""Runs a written model in its real engine, and compares the engine's tokens and predictions with the graded ones."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from transformers import TokenizersBackend

from qtool.common.devices import device_bytes, machine_bytes, return_freed_memory
from qtool.common.errors import InputError
from qtool.common.loader_titles import loader_title
from qtool.common.progress import announce
from qtool.evaluation.engines.catalog import engine_for
from qtool.evaluation.engines.engine import Engine, EngineFailed, NotChecked, Observed, Probe
from qtool.evaluation.engines.graded import divergences, graded_predictions, make_probe, probe_digest
from qtool.inputs.chat_form import ChatForm, shared_start
from qtool.model.pooling import is_embedder
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed, load_tokenizer
from qtool.outputs.gguf.agreement.settings import check_settings
from qtool.outputs.gguf.reading import GgufCheckpoint
from qtool.outputs.written import Written
from qtool.planning.fit import launch_of
from qtool.schema.report import EngineRun, Fit, GradedPredictions
from qtool.storage.local_paths import mentions_a_local_path

_SECONDS = 120
_SECONDS_FOR_A_GIGABYTE = 90
_SHARE_OF_MEMORY = 0.8


@dataclass(frozen=True)
class EngineCheck:
    written: Written[Skeleton]
    device: torch.device
    fit: Fit | None = None
    recorded: GradedPredictions | None = None
    """The predictions in an earlier report. With them, a file that has changed since it was graded is a mismatch."""

    def run(self, why_not: str | None = None) -> dict[str, Any] | None:
        """Returns the keys that the check adds to an evaluation, or None if no engine runs this layout."""
        if not (engine := engine_for(self.written.layout.name)):
            return None
        title = loader_title(engine.name)
        try:
            if cause := why_not or engine.why_missing() or self._obstacle():
                raise NotChecked(cause)
            return self._compared(engine, title)
        except NotChecked as cause:
            return {"engine_left_out": f"not checked in {title}: {_public(cause)}"}
        except EngineFailed as cause:
            return {"engine_failure": f"{title} cannot run the model: {_public(cause)}."}

    @property
    def _folder(self) -> Path:
        """The folder with the config and the tokenizer. For another tool's GGUF file, it is the float model's."""
        return self.written.checkpoint.folder

    def _obstacle(self) -> str | None:
        if not self.written.outline.continues_text or is_embedder(self._folder):
            return "the check is for models that continue text"
        needed = self.fit.total_bytes + self.fit.ram_bytes if self.fit else self.written.weight_bytes
        if needed > _SHARE_OF_MEMORY * (machine_bytes() + (device_bytes(self.device) or 0)):
            return f"running it takes {needed / 1e9:.1f} GB, which this machine cannot spare"
        return None

    def _compared(self, engine: type[Engine], title: str) -> dict[str, Any]:
        outline = self.written.outline
        try:
            tokenizer = load_tokenizer(self._folder, outline.model.config, trusted=outline.trusted)
        except CannotFeed as error:
            raise NotChecked("the model has no tokenizer") from error
        # The flags come from the report's numbers. Its command is text, which anyone could have edited.
        launch = launch_of(self.fit, self.written.layout) if self.fit else None
        limits = (outline.max_positions, self.fit.context if self.fit else None)
        probe = make_probe(tokenizer, outline.vocabulary, min(filter(None, limits), default=None))
        if max(probe.ids[: probe.positions[-1]]) >= outline.vocabulary:
            raise NotChecked("the tokenizer has more tokens than the model")
        checkpoint = self.written.checkpoint
        weights = self._folder / checkpoint.weight_files[0]
        seconds = _SECONDS + _SECONDS_FOR_A_GIGABYTE * self.written.weight_bytes / 1e9
        announce(f"Running the model in {title}.")
        return_freed_memory()
        observed = engine.observe(weights.absolute(), launch, probe, seconds)
        graded = self.recorded
        if not graded or graded.probe != probe_digest(probe):
            graded = graded_predictions(self.written, probe, self.device, engine.logits_dtype)
        by_position = divergences(graded, observed.predictions)
        kl = fmean(by_position)
        difference = self._other_tokens(tokenizer, probe, observed)
        if not difference and not median(by_position) <= graded.allowed_kl:
            difference = f"its predictions are at a KL of {kl:.3g} from the graded ones. {self._what_differs()}"
        speed = round(observed.tokens_per_second, 2)
        return {
            "engine": EngineRun(name=engine.name, version=observed.version, kl=kl, tokens_per_second=speed),
            "engine_failure": difference and f"{title} runs another model than the one that was graded: {difference}",
            "graded_predictions": graded,
        }

    def _other_tokens(self, tokenizer: Any, probe: Probe, observed: Observed) -> str | None:
        if observed.ids not in self._right_ids(tokenizer, probe):
            place = shared_start(observed.ids, probe.ids)
            return f"the tokenizer differs, from token {place} of a built-in text on."
        expected = tokenizer.decode(probe.word_ids, clean_up_tokenization_spaces=False)
        if "".join(observed.words.split()) != "".join(expected.split()):
            return "the tokenizer differs, since it spells some tokens in another way."
        return None

    def _right_ids(self, tokenizer: Any, probe: Probe) -> Iterator[list[int]]:
        """Yields each way to read the model's tokenizer. transformers' class for a model type may override its file."""
        yield probe.ids
        if (file := self._folder / "tokenizer.json").exists():
            as_stored = ChatForm(TokenizersBackend(tokenizer_file=str(file)))
            yield ChatForm(tokenizer).start_ids() + as_stored.encode(probe.text)
        by_the_written_config = load_tokenizer(self._folder, None, trusted=self.written.outline.trusted)
        yield by_the_written_config(probe.text, verbose=False).input_ids

    def _what_differs(self) -> str:
        if isinstance(self.written.checkpoint, GgufCheckpoint):
            try:
                check_settings(self.written.checkpoint.model, self.written.outline, self._folder)
            except InputError as error:
                return f"The settings differ. {_public(error)}"
            return "The weights differ: the tokens and the file's known settings are right."
        return "The tokens are right, so the weights differ, or the engine reads the config in another way."


def _public(cause: Exception) -> str:
    return "the cause names a local path" if mentions_a_local_path(str(cause)) else str(cause)
