"""What a run has finished, kept on disk so that the same command can go on from there to the same bytes."""

import json
import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, Field

from qtool.common.progress import announce
from qtool.common.team import ALONE, Team
from qtool.methods.log import Log
from qtool.model.halving import halved
from qtool.model.store import ActivationStore
from qtool.model.stream import MICRO_BATCH_TOKENS, Stream
from qtool.planning.manifest import Manifest
from qtool.planning.plan import Plan
from qtool.schema.recipe import Recipe
from qtool.storage.checkpoint import dtype_name
from qtool.storage.disk import checksum, flush, flush_tree, remove
from qtool.storage.shards import ShardWriter, lay_out
from qtool.storage.workspace import Workspace
from qtool.version import VERSION


class ModelProgress(BaseModel):
    tensors: dict[str, int] = Field(default_factory=dict)
    """With their checksums."""
    log: Log = Field(default_factory=Log)


class Output(NamedTuple):
    """One model on its way to the disk."""

    manifest: Manifest
    writer: ShardWriter
    log: Log


class Progress(BaseModel):
    fingerprint: str
    version: str = ""
    recipe: Recipe
    """With the schemes that a size budget chose."""
    threads: int
    calibration_dtype: str
    halvings: int = 0
    """How often the micro-batches have been halved, each time that the device ran out of memory."""
    recorded_halvings: int = 0
    """The same, for the saved activations."""
    processes: int = 1
    blocks: int = 0
    records: int = 0
    models: list[ModelProgress]
    activations: dict[str, str] = Field(default_factory=dict)
    """With their checksums."""


class Journal:
    plan: Plan
    progress: Progress
    outputs: list[Output]

    def __init__(self, workspace: Workspace, fingerprint: str) -> None:
        self._workspace, self._fingerprint = workspace, fingerprint
        self.notes: list[str] = []
        self._thread: ThreadPoolExecutor | None = None
        self._recording: Future[None] | None = None

    def take_up(self, plan: Plan) -> bool:
        """Whether there is sound, unfinished work of this same command."""
        if is_sound := self._reopen(plan):
            blocks = len(plan.model.outline.blocks)
            self._note(f"Resumed an interrupted run, after {self.progress.blocks} of {blocks} blocks.")
        return is_sound

    def _reopen(self, plan: Plan) -> bool:
        workspace = self._workspace
        if not workspace.progress_file.exists():
            return False
        try:
            found = Progress.model_validate_json(workspace.progress_file.read_bytes())
        except ValueError:
            return self._set_aside("is damaged")
        if (found.fingerprint, found.version) != (self._fingerprint, VERSION):
            return self._set_aside("was for another source, recipe, text or version of qtool")
        if found.processes != plan.execution.processes:
            return self._set_aside(f"was for --processes {found.processes}")
        recipe = found.recipe.model_copy(update={"max_kl": plan.recipe.max_kl})
        self._open(plan.with_recipe(recipe).calibrating_in(getattr(torch, found.calibration_dtype)), found)
        kept = (output.writer.keep(model.tensors) for output, model in zip(self.outputs, found.models, strict=True))
        if not all(kept) or _checksums(self._activations) != found.activations:
            return self._set_aside("is damaged")
        for path in workspace.folder.iterdir():
            if path.name not in self.plan.files:
                remove(path)
        return True

    def begin(self, plan: Plan) -> None:
        self._await_record()
        self._workspace.start_afresh()
        progress = Progress(
            fingerprint=self._fingerprint,
            version=VERSION,
            recipe=plan.recipe,
            threads=torch.get_num_threads(),
            calibration_dtype=dtype_name(plan.execution.calibration_dtype),
            processes=plan.execution.processes,
            models=[ModelProgress() for _ in plan.manifests],
        )
        self._open(plan, progress)
        if plan.options.has_budget:
            self.record(0, {})

    def go_on_with_less_memory(self) -> None:
        """From the last finished block, with half as many tokens at a time and no activations kept on the device."""
        self._await_record()
        halvings, execution = self.progress.halvings + 1, self.plan.execution
        plan = replace(self.plan, execution=replace(execution, memory=replace(execution.memory, stays_on_device=False)))
        remove(self._workspace.scratch)
        if not self._reopen(plan):
            self.begin(plan)
        self.progress.halvings = halvings
        self._note(
            f"{execution.device} ran out of memory, so the run went on after {self.progress.blocks} blocks with at "
            f"most {self.micro_batch_tokens} tokens at a time."
        )

    @property
    def micro_batch_tokens(self) -> int:
        inputs = self.plan.data.calibration
        if not (inputs and self.progress.halvings):
            return MICRO_BATCH_TOKENS
        return max(replace(inputs, batches=halved(inputs.batches, self.progress.halvings)).positions)

    @property
    def can_take_less_memory(self) -> bool:
        if (inputs := self.plan.data.calibration) is None:
            return False
        now, then = (len(halved(inputs.batches, self.progress.halvings + more)) for more in (0, 1))
        return then > now or self.plan.execution.memory.stays_on_device

    def adopt_shards(self) -> None:
        delivered = self._workspace.delivered / self._fingerprint
        if files := [file for file in self.plan.manifest.files if (delivered / file).exists()]:
            for file in files:
                self.outputs[0].writer.adopt(delivered / file)
            self.record(self.progress.blocks, {})
            self._note(f"{len(files)} weight files were written by separate workers.")
        remove(self._workspace.delivered)

    def record(self, blocks: int, streams: Mapping[str, Stream | ActivationStore], team: Team = ALONE) -> None:
        """The record changes by one rename, once all that it speaks of is on the disk."""
        self._await_record()
        earlier = self._activations
        self.progress.blocks, self.progress.records = blocks, self.progress.records + 1
        self.progress.recorded_halvings = self.progress.halvings
        remove(self._activations)
        save_streams(self._activations, streams, team)
        for output, model in zip(self.outputs, self.progress.models, strict=True):
            model.tensors = dict(output.writer.checksums)
        weights = [path for output in self.outputs for path in output.writer.take_unflushed()]
        commit = partial(self._commit, self.progress.model_dump(mode="json"), weights, self._activations, earlier)
        if self._thread:
            self._recording = self._thread.submit(commit)
        else:
            commit()

    @contextmanager
    def recording_behind(self) -> Iterator[None]:
        """Inside, a record goes to the disk as the work goes on. The next one, or the end, raises its errors."""
        try:
            with ThreadPoolExecutor(1) as self._thread:
                yield
                self._await_record()
        finally:
            self._thread = self._recording = None

    def _await_record(self) -> None:
        if self._recording:
            self._recording.result()

    def _commit(self, progress: dict[str, Any], weights: list[Path], activations: Path, earlier: Path) -> None:
        flush_tree(activations)
        flush(*weights)
        progress_file = self._workspace.progress_file
        draft = progress_file.with_suffix(".draft")
        draft.write_text(json.dumps(progress | {"activations": _checksums(activations)}), encoding="utf-8")
        flush(draft)
        draft.replace(progress_file)
        flush(progress_file.parent)
        remove(earlier)

    def restore(self, streams: Mapping[str, Stream | ActivationStore], team: Team = ALONE) -> None:
        if self.progress.blocks:
            restore_streams(self._activations, streams, team)

    def final_writer(self, manifest: Manifest) -> ShardWriter:
        return ShardWriter(self._workspace.folder, manifest.specs, manifest.shards)

    @property
    def _activations(self) -> Path:
        return self._workspace.root / f"record-{self.progress.records}"

    def _open(self, plan: Plan, progress: Progress) -> None:
        self.plan, self.progress = plan, progress
        self.outputs = [
            Output(manifest, self._draft(index, manifest) if plan.distils else self.final_writer(manifest), model.log)
            for index, (manifest, model) in enumerate(zip(plan.manifests, progress.models, strict=True))
        ]

    def _draft(self, index: int, manifest: Manifest) -> ShardWriter:
        """The same tensors in one safetensors file, whatever the layout, for distillation to read."""
        (folder := self._workspace.root / f"draft-{index}").mkdir(exist_ok=True)
        return ShardWriter(folder, manifest.specs, lay_out(manifest.specs, sys.maxsize))

    def _set_aside(self, cause: str) -> bool:
        self._note(f"Started afresh: the unfinished work for this output {cause}.")
        return False

    def _note(self, text: str) -> None:
        announce(text)
        self.notes.append(text)


def save_streams(folder: Path | None, streams: Mapping[str, Stream | ActivationStore], team: Team) -> None:
    """Each process saves its own, in the first one's `folder`."""
    place = team.from_first(folder)
    for name, stream in streams.items():
        stream.save(ActivationStore(place / _own_name(name, team)))
    team.wait()


def restore_streams(folder: Path | None, streams: Mapping[str, Stream | ActivationStore], team: Team) -> None:
    place = team.from_first(folder)
    for name, stream in streams.items():
        stream.restore(ActivationStore(place / _own_name(name, team)))


def _own_name(stream: str, team: Team) -> str:
    return f"{stream}-of-process-{team.rank}" if team.rank else stream


def _checksums(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): checksum(path) for path in folder.glob("*/*")}
