"""Carries token windows through a model, one block at a time.

Masks, rotary tables and the like differ from block to block, so each block's arguments come from the model's own
forward: earlier blocks are bypassed with the stored activations, and the pass is stopped at the block in question.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qtool.errors import InputError, QtoolError, first_line, machine_faults
from qtool.model.block import Block, Call, cast_floats, flat_output
from qtool.model.intercept import replaced_forwards, returning, run_until
from qtool.model.outline import Weights
from qtool.model.skeleton import Skeleton
from qtool.model.store import ActivationStore
from qtool.progress import tracked

MICRO_BATCH_TOKENS = 2048
PROBE_TOKENS = 32


class Stream:
    """Takes up whatever `store` holds; `Stream.start` fills a new one. The skeleton must be `runnable`."""

    def __init__(self, skeleton: Skeleton, weights: Weights, store: ActivationStore) -> None:
        self._skeleton, self._weights, self._store = skeleton, weights, store
        model = skeleton.model
        self.device, self.dtype = model.device, model.dtype
        self._blocks = [model.get_submodule(name) for name in skeleton.blocks]
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        tables = {key for module in (self._embedding, self._head) for key in self._outer_keys_of(module)}
        self._outer = Block("", model, self._read([key for key in skeleton.outer_keys if key not in tables]))

    @classmethod
    @torch.no_grad()
    def start(cls, skeleton: Skeleton, weights: Weights, batches: Sequence[Tensor], store: ActivationStore) -> "Stream":
        stream = cls(skeleton, weights, store)
        outer = stream._with_table(stream._embedding)
        looked_up: list[Tensor] = []
        with stream._embedding.register_forward_hook(lambda module, args, output: looked_up.append(output.clone())):
            for batch, ids in enumerate(batches):
                run_until(outer, stream._inputs(ids), stream._blocks[0])
                store.put(f"inputs-{batch}", (ids.clone(), tuple(looked_up)))
                looked_up.clear()
        store.put("position", (0, len(batches)))
        return stream

    @property
    def finished(self) -> int:
        """How many blocks the stream has passed."""
        return self._store.get("position", self.device)[0]

    @property
    def batches(self) -> range:
        return range(self._store.get("position", self.device)[1])

    def load_next(self) -> Block:
        """The next block, with its tensors as they are stored."""
        return self._skeleton.load_block(self._skeleton.blocks[self.finished], self._weights, self.device)

    @torch.no_grad()
    def call(self, batch: int) -> Call:
        """The arguments that the model gives the next block, or after the last one its head."""
        with self._bypassed(batch) as inputs:
            return run_until(self._outer, inputs, [*self._blocks, self._head][self.finished])

    def prepared(self, block: Block) -> Block:
        return block.to(self.dtype)

    def advance(self, block: Block) -> None:
        """Run every micro-batch through the next block, and keep the results."""
        prepared = self.prepared(block)
        self.advance_with(lambda batch, call: prepared.run_once(call))

    @torch.no_grad()
    def advance_with(self, run: Callable[[int, Call], Any]) -> None:
        finished = self.finished
        for batch in self.batches:
            self._store.put(f"after-{finished + 1}-{batch}", run(batch, self.call(batch)))
        # The old activations go only once the new ones are whole, so a store on disk survives an interruption.
        self._store.put("position", (finished + 1, len(self.batches)))
        for batch in self.batches if finished else ():
            self._store.drop(f"after-{finished}-{batch}")

    def output(self, batch: int) -> Any:
        """What the last finished block returned."""
        return self._store.get(f"after-{self.finished}-{batch}", self.device)

    def fork(self) -> "Stream":
        """A stream that goes its own way from here. Only one that is in memory can fork."""
        twin = copy.copy(self)
        twin._store = self._store.fork()
        return twin

    def head(self) -> Block:
        """The model outside its blocks, with the head loaded."""
        return self._with_table(self._head)

    def logits(self, tokens_at_once: int, head: Block | None = None) -> Iterator[Tensor]:
        """After the last block: the logits [tokens, vocabulary] of every window in turn, a few tokens at a time."""
        outer = head or self.head()
        for batch in self.batches:
            for hidden in self.call(batch).args[0].flatten(0, 1).split(tokens_at_once):
                # Through the model's forward, since some scale or cap what the head returns.
                with (
                    torch.no_grad(),
                    self._bypassed(batch) as inputs,
                    self._head.register_forward_pre_hook(lambda module, args, part=hidden: (part[None], *args[1:])),
                ):
                    logits = outer.run(inputs).logits[0]
                yield logits

    @torch.no_grad()
    def ordinary_head_input(self, ids: Tensor) -> Call:
        """What the head gets in one unbroken forward pass, with each block loaded just while it runs."""

        def loading(name: str, module: nn.Module) -> Callable[..., Any]:
            own_forward = module.forward

            def forward(*args: Any, **kwargs: Any) -> Any:
                block = self._skeleton.load_block(name, self._weights, self.device).to(self.dtype)
                with replaced_forwards({module: own_forward}):
                    return block.run_once(Call(args, kwargs))

            return forward

        named = zip(self._skeleton.blocks, self._blocks, strict=True)
        with replaced_forwards({module: loading(name, module) for name, module in named}):
            return run_until(self._with_table(self._embedding), self._inputs(ids), self._head)

    @contextmanager
    def _bypassed(self, batch: int) -> Iterator[Call]:
        ids, looked_up = self._store.get(f"inputs-{batch}", self.device)
        lookups = iter(looked_up)
        forwards = {self._embedding: lambda *args, **kwargs: next(lookups)}
        if passed := self._blocks[: self.finished]:
            # The last block gets a copy of its own, untouched by in-place work between the earlier ones.
            ignored, last = self.output(batch), self.output(batch)
            forwards |= dict.fromkeys(passed, returning(ignored))
            forwards[passed[-1]] = returning(last)
        with replaced_forwards(forwards):
            yield self._inputs(ids)

    def _inputs(self, ids: Tensor) -> Call:
        return Call((), {"input_ids": ids.to(self.device), "use_cache": False, "return_dict": True})

    def _outer_keys_of(self, module: nn.Module) -> list[str]:
        return [
            key for key in self._skeleton.keys_of(self._skeleton.name_of(module)) if key in self._skeleton.outer_keys
        ]

    def _with_table(self, module: nn.Module) -> Block:
        return self._outer.with_tensors(self._read(self._outer_keys_of(module)))

    def _read(self, keys: Sequence[str]) -> dict[str, Tensor]:
        return {key: cast_floats(self._weights(key).to(self.device), self.dtype) for key in keys}


def micro_batches(windows: Tensor) -> Sequence[Tensor]:
    return windows.split(max(1, MICRO_BATCH_TOKENS // windows.shape[1]))


def streamable(skeleton: Skeleton, weights: Weights, windows: Tensor, device: torch.device) -> Skeleton:
    """`skeleton` if its streamed forward equals the ordinary one on a few tokens, or else the model as one block."""
    for candidate in (skeleton, skeleton.as_one_block()):
        if _streams_faithfully(candidate.runnable(device, torch.float32), weights, windows[:1, :PROBE_TOKENS]):
            return candidate
    raise InputError(
        "The float model gives NaN, or another result each time, when qtool runs it. "
        "Check the source, or use a data-free --method with --no-eval."
    )


def _streams_faithfully(skeleton: Skeleton, weights: Weights, ids: Tensor) -> bool:
    try:
        with machine_faults():
            stream = Stream.start(skeleton, weights, [ids], ActivationStore())
            expected = flat_output(stream.ordinary_head_input(ids).args)
            for _ in tracked("Checking the blocks", skeleton.blocks):
                stream.advance(stream.load_next())
            streamed = flat_output(stream.call(0).args)
    except QtoolError:
        raise
    except Exception as error:  # model code that relies on what a bypassed block would have done
        if len(skeleton.blocks) > 1:
            return False
        raise InputError(
            f"The model does not run on text alone ({first_line(error)}). Use a data-free --method with --no-eval."
        ) from error
    return bool((streamed - expected).norm() <= 1e-4 * expected.norm())
