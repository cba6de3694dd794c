"""Gradient descent on the whole quantized model, towards the float one's predictions, as in DWQ and EfficientQAT.

One block is in memory at a time, with its share of the optimizer's state. Nothing depends on how many steps will be
taken, so a run that a time limit stops equals one that was asked for that many steps. In place of a falling learning
rate, the result is an average of the later steps.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.adam import adam

from qtool.methods.distillation.student import Gains, Student
from qtool.methods.distillation.teacher import Teacher, summed_kl
from qtool.model.block import Block, cast_floats
from qtool.model.streaming.store import ActivationStore
from qtool.model.streaming.stream import Stream
from qtool.model.streaming.tape import Tape

STEP_TOKENS = 1024
_HELD_ASIDE_TOKENS = 2048
_HELD_ASIDE_SHARE = 16
_RATE_AT_4_BITS = 2.5e-4  # on SmolLM2-135M, four times this raised the KL
_STEPS_BETWEEN_CHECKS = 16
_PATIENCE = 2

AnyStream = TypeVar("AnyStream", bound=Stream)


def split_windows(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Splits calibration windows into those to train on, and held-out ones by which distillation is judged."""
    count = max(1, min(_HELD_ASIDE_TOKENS // windows.shape[1], len(windows) // _HELD_ASIDE_SHARE))
    is_held = torch.zeros(len(windows), dtype=torch.bool)
    is_held[(2 * torch.arange(count) + 1) * len(windows) // (2 * count)] = True
    return windows[~is_held], windows[is_held]


@dataclass
class DistillationState:
    kl_before: float
    kl: float
    """The lowest KL so far on the held-out windows."""
    steps: int = 0
    best_step: int = 0
    checked_step: int = 0
    is_over: bool = False


@dataclass(frozen=True)
class Distillation:
    student: Student
    bits: float
    """The bit width of most weights. The fewer bits, the farther the scales are from their best."""
    teacher: Teacher
    judge: Teacher
    """The float model's predictions on the held-out windows."""
    state: ActivationStore
    """The gains and the optimizer's state: all that a later run needs to resume."""
    scratch: ActivationStore
    seed: int

    @property
    def progress(self) -> DistillationState:
        return DistillationState(**self.state.get("progress", self._device))

    def begin(self) -> None:
        for index, part in enumerate(self._parts):
            zeros = self.student.no_gains(part)
            for kind in ("gains", "momentum", "variance", "average", "best"):
                self.state.put(f"{kind}-{index}", zeros, copy=True)
        kl = self._held_aside_kl()
        self._record(DistillationState(kl, kl))

    def step(self) -> None:
        progress = self.progress
        count = len(self.teacher.batches)
        if progress.is_over:
            return
        epoch, place = divmod(progress.steps, count)
        batch = int(torch.randperm(count, generator=torch.Generator().manual_seed(self.seed + epoch))[place])
        predictions = self.teacher.predictions(batch)
        progress.steps += 1
        tape = self._forward(Tape, self.teacher.batches[batch], "gains")
        for index in reversed(range(len(self._parts))):
            gains = {key: gain.requires_grad_() for key, gain in self._read("gains", index).items()}
            with torch.enable_grad():
                if (part := self._parts[index]) is None:
                    vectors = {key: cast_floats(self.student.vector(key, gains), tape.dtype) for key in gains}
                    tape.back_from_logits(lambda _, *given: summed_kl(predictions, *given), vectors, tape.head())
                else:
                    tape.back_through(tape.prepared(self._block(part, gains)).run)
            self._update(index, gains, progress.steps)
        self._record(progress)
        if progress.steps % _STEPS_BETWEEN_CHECKS == 0:
            self._check()

    def end(self) -> None:
        if self.progress.steps > self.progress.checked_step:
            self._check()
        self._record(replace(self.progress, is_over=True))

    def best_gains(self) -> Iterator[tuple[list[str], Gains]]:
        """Yields the tensor keys and the best gains of each block, or nothing if no step helped."""
        if self.progress.best_step:
            for index, part in enumerate(self._parts):
                yield self.student.keys_of(part), self._read("best", index)

    def _update(self, index: int, gains: Gains, step: int) -> None:
        momentum, variance, average = (self._read(kind, index) for kind in ("momentum", "variance", "average"))
        gradients = {key: gain.grad.nan_to_num_(0, 0, 0) for key, gain in gains.items() if gain.grad is not None}
        moved, moments, variances = ([each[key].detach() for key in gradients] for each in (gains, momentum, variance))
        steps = [torch.tensor(step - 1.0) for _ in moved]
        rate = _RATE_AT_4_BITS * 2 ** (4 - self.bits)
        settings: dict[str, Any] = {"beta1": 0.8, "beta2": 0.99, "lr": rate, "weight_decay": 0, "eps": 1e-12}
        adam(moved, [*gradients.values()], moments, variances, [], steps, amsgrad=False, maximize=False, **settings)
        for key, gain in gains.items():
            average[key].lerp_(gain.detach(), 3 / (step + 2))
        for kind, values in {"gains": gains, "momentum": momentum, "variance": variance, "average": average}.items():
            self.state.put(f"{kind}-{index}", values)

    def _check(self) -> None:
        progress = self.progress
        kl = self._held_aside_kl()
        progress.checked_step = progress.steps
        if kl < progress.kl:
            progress.kl = kl
            progress.best_step = progress.steps
            for index in range(len(self._parts)):
                self.state.put(f"best-{index}", self._read("average", index))
        progress.is_over = progress.steps - progress.best_step >= _PATIENCE * _STEPS_BETWEEN_CHECKS
        self._record(progress)

    def _held_aside_kl(self) -> float:
        total = 0.0
        for batch, ids in enumerate(self.judge.batches):
            predictions = self.judge.predictions(batch)
            start = 0
            for logits in self._forward(Stream, ids, "average").logits():
                total += float(summed_kl(predictions, slice(start, start + len(logits)), logits.float()))
                start += len(logits)
        return total / sum(ids.numel() for ids in self.judge.batches)

    @torch.no_grad()
    def _forward(self, kind: type[AnyStream], ids: Tensor, gains: str) -> AnyStream:
        skeleton = self.student.skeleton
        self.scratch.clear()
        outside = self.student.weights(self._read(gains, len(skeleton.blocks)))
        stream = kind.start(skeleton, outside, [ids], self.scratch)
        for index, name in enumerate(skeleton.blocks):
            stream.advance(self._block(name, self._read(gains, index)))
        return stream

    def _block(self, name: str, gains: Gains) -> Block:
        return self.student.skeleton.load_block(name, self.student.weights(gains), self._device)

    def _read(self, kind: str, index: int) -> Gains:
        return self.state.get(f"{kind}-{index}", self._device)

    def _record(self, progress: DistillationState) -> None:
        self.state.put("progress", asdict(progress))

    @property
    def _parts(self) -> list[str | None]:
        """The names of the blocks, and then None for the tensors outside them."""
        return [*self.student.skeleton.blocks, None]

    @property
    def _device(self) -> torch.device:
        return self.student.skeleton.model.device
