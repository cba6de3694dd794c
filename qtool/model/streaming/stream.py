"""Carries inputs through a model, one block at a time.

Masks, rotary tables and the like differ from block to block, so each block's arguments come from the model's own
forward: earlier blocks are bypassed with the stored activations, and the pass is stopped at the block in question.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from qtool.model.block import Block, Call, cast_floats
from qtool.model.intercept import replaced_forwards, replaying, returning, run_until
from qtool.model.streaming.blocks import load_blocks
from qtool.model.streaming.halving import cut_like, halved
from qtool.model.streaming.store import ActivationStore
from qtool.model.structure.outline import Weights
from qtool.model.structure.skeleton import Skeleton

MICRO_BATCH_TOKENS = 2048
PROBE_TOKENS = 32
LOGITS_AT_ONCE = 1 << 23

Batch = dict[str, Tensor]
"""Keyword arguments for a model."""


class Stream:
    """Takes up whatever `store` holds; `Stream.start` fills a new one. The skeleton must be `runnable`."""

    def __init__(self, skeleton: Skeleton, weights: Weights, store: ActivationStore) -> None:
        self._skeleton = skeleton
        self._weights = weights
        self._store = store
        model = skeleton.model
        self.device = model.device
        self.dtype = model.dtype
        self._blocks = [model.get_submodule(name) for name in skeleton.blocks]
        # A language model's tables are large, so each is loaded only while it is needed.
        self._embedding = model.get_input_embeddings() if skeleton.loads_tables_apart else None
        self._head = model.get_output_embeddings() if skeleton.loads_tables_apart else None
        tables = {key for module in (self._embedding, self._head) for key in self._outer_keys_of(module)}
        outer_keys = [key for key in skeleton.outer_keys if key not in tables]
        self._served_outside = {
            name: each for name, each in skeleton.serving.items() if f"{name}.weight" in skeleton.outer_keys
        }
        self._outer = Block("", model, self._read(outer_keys))
        caches = skeleton.continues_text or "use_cache" in inspect.signature(model.forward).parameters
        self._switches = {"return_dict": True} | ({"use_cache": False} if caches else {})
        self._tower_outputs: dict[int, dict[nn.Module, list[Any]]] = {}
        """By batch. A tower lies before the first block, and would otherwise run again for every block."""
        lists = [name.rpartition(".")[0] for name in skeleton.blocks]
        self._list_ends = {count for count in range(1, len(lists)) if lists[count - 1] != lists[count]}

    @classmethod
    @torch.no_grad()
    def start(
        cls, skeleton: Skeleton, weights: Weights, batches: Sequence[Batch | Tensor], store: ActivationStore
    ) -> Self:
        """A bare tensor is token ids."""
        stream = cls(skeleton, weights, store)
        outer = stream._with_table(stream._embedding)
        looked_up = []
        with (stream._embedding or nn.Module()).register_forward_hook(
            lambda _, args, out: looked_up.append(out.clone())
        ):
            for index, given in enumerate(batches):
                batch = {"input_ids": given} if isinstance(given, Tensor) else given
                if stream._embedding:
                    with stream._recording_towers(index):
                        run_until(outer, stream._inputs(batch), stream._blocks[0])
                store.put(f"inputs-{index}", (batch, tuple(looked_up)), copy=True)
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

    @property
    def has_head_apart(self) -> bool:
        return self._head is not None

    def load_next(self) -> Block:
        """The next block, with its tensors as they are stored."""
        return self._skeleton.load_block(self._skeleton.blocks[self.finished], self._weights, self.device)

    @torch.no_grad()
    def call(self, batch: int) -> Call:
        """The arguments that the model gives the next block, or after the last one its head."""
        with self._bypassed(batch) as inputs:
            target: Any = [*self._blocks, self._head][self.finished]
            return self._with_shared(run_until(self._outer, inputs, target), batch)

    def _with_shared(self, call: Call, batch: int) -> Call:
        """With what the blocks that were bypassed had left for later ones."""
        if (key := f"after-{self.finished}-shared{batch}") in self._store:
            for name, entries in self._store.get(key, self.device).items():
                call.kwargs.get(name, {}).update(entries)
        return call

    def prepared(self, block: Block) -> Block:
        return block.to(self.dtype)

    def advance(self, block: Block) -> None:
        """Run every micro-batch through the next block, and move on."""
        self.run_through(block)
        self.move_on()

    def run_through(self, block: Block) -> None:
        """Runs every micro-batch through the next block and stores the outputs, without moving on."""
        prepared = self.prepared(block)
        self.keep_outputs(lambda batch, call: prepared.run_once(call))

    def run_to_the_end(self, title: str) -> Self:
        """Runs every micro-batch through all the blocks."""
        for block in load_blocks(self._skeleton, self._weights, title):
            self.advance(block)
            del block
        return self

    @torch.no_grad()
    def keep_outputs(self, run: Callable[[int, Call], Any]) -> None:
        """What `run` gives for each micro-batch is the next block's output. The stream stays before that block."""
        for batch in self.batches:
            call = self.call(batch)
            after = f"after-{self.finished + 1}"
            self._store.put(f"{after}-{batch}", self._worth_keeping(run(batch, call)))
            if any(call.shared.values()):
                self._store.put(f"{after}-shared{batch}", call.shared)
            del call  # before the next is made

    def move_on(self) -> None:
        """Past the block whose outputs have been kept."""
        finished = self.finished
        self._store.put("position", (finished + 1, len(self.batches)))
        self._forget(finished)

    def _forget(self, finished: int) -> None:
        """The outputs of so many blocks. An encoder's last output stays, for the decoder to read."""
        if finished and finished not in self._list_ends:
            self._store.drop_all(f"after-{finished}-")

    def output(self, batch: int) -> Any:
        """What the last finished block returned."""
        return self._store.get(f"after-{self.finished}-{batch}", self.device)

    def fork(self) -> "Stream":
        """A stream that goes its own way from here. Only one that is in memory can fork."""
        twin = copy.copy(self)
        twin._store = self._store.fork()
        return twin

    @property
    def can_be_saved(self) -> bool:
        """Only plain values are ever read back from a disk."""
        leaves = tree_leaves(self.output(0), lambda part: type(part) not in (tuple, list, dict))
        return all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves)

    def save(self, folder: Path) -> None:
        """All but the inputs, which `start` makes again."""
        self._store.save(folder, [key for key in self._store.keys if not key.startswith("inputs-")])

    def restore(self, folder: Path) -> None:
        self._store.restore(folder)

    def halve(self, batches: Sequence[Batch], halvings: int) -> None:
        """For a stream that was started on the halves of these `batches`, and restored from one that had them whole."""
        finished = self.finished
        cpu = torch.device("cpu")
        count = len(halved(batches, halvings))
        place = count
        for index in reversed(range(len(batches))):  # from the end, since the pieces take the higher numbers
            place -= len(halved([batches[index]], halvings))
            for kind in (f"after-{finished}-", f"after-{finished}-shared"):
                if f"{kind}{index}" in self._store:
                    parts = cut_like(batches[index], self._store.get(f"{kind}{index}", cpu), halvings)
                    self._store.drop(f"{kind}{index}")
                    for offset, part in enumerate(parts):
                        self._store.put(f"{kind}{place + offset}", part)
        self._store.put("position", (finished, count))

    def head(self) -> Block:
        """The model outside its blocks, with the head loaded."""
        return self._with_table(self._head).with_serving(self._served_outside)

    def logits(
        self, tokens_at_once: int, head: Block | None = None, places: Sequence[list[int]] | None = None
    ) -> Iterator[Tensor]:
        """After the last block: the logits [tokens, vocabulary] of every window in turn, a few tokens at a time.

        `places` picks some tokens of each micro-batch, which are counted across its windows.
        """
        outer = head or self.head()
        for batch in self.batches:
            picked = places[batch] if places else slice(None)
            if self._head is None:
                yield from self.final_output(batch).logits.flatten(0, 1)[picked].split(tokens_at_once)
                continue
            for hidden in self.call(batch).args[0].flatten(0, -2)[picked].split(tokens_at_once):
                with torch.no_grad():
                    logits = self._logits_of(batch, hidden, outer)
                yield logits

    def _logits_of(self, batch: int, hidden: Tensor, head: Block) -> Tensor:
        """Through the model's forward, since some scale or cap what the head returns."""
        assert self._head
        with (
            self._bypassed(batch) as inputs,
            self._head.register_forward_pre_hook(lambda module, args: (hidden[None], *args[1:])),
        ):
            return head.run(inputs).logits[0]

    @torch.no_grad()
    def final_output(self, batch: int) -> Any:
        """After the last block: all that the model returns."""
        with self._bypassed(batch) as inputs:
            return self.head().run(inputs)

    @torch.no_grad()
    def ordinary_output(self, batch: Batch) -> Any:
        """Of one unbroken forward pass, with each block and table loaded just while it runs."""
        tables = (table for table in (self._embedding, self._head) if table and self._outer_keys_of(table))
        names = [*self._skeleton.blocks, *map(self._skeleton.name_of, tables)]
        with loading_as_they_run(self._skeleton, names, self._weights):
            return self._outer.run(self._inputs(batch))

    @contextmanager
    def _recording_towers(self, batch: int) -> Iterator[None]:
        outputs: dict[nn.Module, list[Any]] = {}
        self._tower_outputs[batch] = outputs

        def keep(tower: nn.Module, args: Any, output: Any) -> None:
            outputs.setdefault(tower, []).append(copy.copy(output))  # the wrapper may set its fields afterwards

        with ExitStack() as hooks:
            for tower in self._skeleton.towers:
                hooks.enter_context(tower.register_forward_hook(keep))
            yield

    @contextmanager
    def _bypassed(self, batch: int, latest: Any = None) -> Iterator[Call]:
        """`latest` takes the place of the last finished block's stored output."""
        inputs, looked_up = self._store.get(f"inputs-{batch}", self.device)
        finished = self.finished
        start = 0
        forwards = {self._embedding: replaying(looked_up)} if self._embedding else {}
        for tower, outputs in self._tower_outputs.get(batch, {}).items():
            forwards[tower] = replaying(map(copy.copy, outputs))
        for end in sorted(count for count in {*self._list_ends, finished} if 0 < count <= finished):
            # The last block gets a copy of its own, untouched by in-place work between the earlier ones.
            ignored, last = (self._store.get(f"after-{end}-{batch}", self.device) for _ in range(2))
            forwards |= dict.fromkeys(self._blocks[start:end], returning(ignored))
            forwards[self._blocks[end - 1]] = returning(last)
            start = end
        if latest is not None:
            forwards[self._blocks[finished - 1]] = returning(latest)
        with replaced_forwards(forwards):
            yield self._inputs(inputs)

    def _worth_keeping(self, output: Any) -> Any:
        """Some decoders' blocks also return their attention weights, which nothing reads and which dwarf the rest."""
        if not (self._skeleton.continues_text and type(output) is tuple and isinstance(output[0], Tensor)):
            return output
        square = (output[0].shape[-2],) * 2
        return (
            output[0],
            *(None if isinstance(part, Tensor) and part.shape[2:] == square else part for part in output[1:]),
        )

    def _inputs(self, batch: Batch) -> Call:
        tensors = {name: cast_floats(tensor.to(self.device), self.dtype) for name, tensor in batch.items()}
        return Call((), tensors | self._switches)

    def _outer_keys_of(self, module: nn.Module | None) -> list[str]:
        keys = self._skeleton.keys_of(self._skeleton.name_of(module)) if module else []
        return [key for key in keys if key in self._skeleton.outer_keys]

    def _with_table(self, module: nn.Module | None) -> Block:
        return self._outer.with_tensors(self._read(self._outer_keys_of(module)))

    def _read(self, keys: Sequence[str]) -> dict[str, Tensor]:
        return {key: cast_floats(self._weights(key).to(self.device), self.dtype) for key in keys}


@contextmanager
def loading_as_they_run(skeleton: Skeleton, names: Iterable[str], weights: Weights) -> Iterator[None]:
    """Each of these modules of the skeleton's model has its weights only while it runs."""
    device = skeleton.model.device
    dtype = skeleton.model.dtype

    def loading(name: str, module: nn.Module) -> Callable[..., Any]:
        own_forward = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            block = skeleton.load_block(name, weights, device).to(dtype)
            with replaced_forwards({module: own_forward}):
                return block.run_once(Call(args, kwargs))

        return forward

    modules = {name: skeleton.model.get_submodule(name) for name in names}
    with replaced_forwards({module: loading(name, module) for name, module in modules.items()}):
        yield


def micro_batches(windows: Tensor, tokens: int = MICRO_BATCH_TOKENS) -> Sequence[Tensor]:
    return windows.split(max(1, tokens // windows.shape[1]))


def first_sample(batch: Batch) -> Batch:
    """A batch of one stays whole: its images may be stored as many patches."""
    is_single = len(next(iter(batch.values()))) == 1
    return batch if is_single else {name: part[:1] for name, part in batch.items()}
