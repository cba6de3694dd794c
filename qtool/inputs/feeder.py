"""Builds the calibration and evaluation inputs that suit a model: text, images, audio, or images with prompts."""

import inspect
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from qtool.inputs.batches import Inputs, Purpose
from qtool.inputs.builtin import builtin_text
from qtool.inputs.media import MEDIA_INPUTS, image_files, image_prompts, media_inputs
from qtool.inputs.text import Tokenizer
from qtool.model.pooling import is_embedder
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed

_CAPTION_TOKENS = 32


class Feeder:
    def __init__(self, folder: Path, skeleton: Skeleton, column: str | None) -> None:
        self._folder = folder
        self._skeleton = skeleton
        self._column = column

    def inputs(self, purpose: Purpose, origin: Path | None, count: int | None, length: int | None) -> Inputs:
        model = self._skeleton.model
        if self._skeleton.sees_images:
            return self._vlm_inputs(purpose, origin, count, length)
        judged_as_embedder = purpose == "evaluation" and is_embedder(self._folder)
        if self._skeleton.continues_text and not judged_as_embedder:
            return self._tokenizer.windows(purpose, origin, count, length)
        if model.main_input_name == "input_ids":
            inputs = self._tokenizer.passages(purpose, origin, count, length)
        elif model.main_input_name in MEDIA_INPUTS:
            inputs = media_inputs(self._folder, self._skeleton, purpose, origin, count)
        else:
            raise CannotFeed(
                f"{type(model).__name__} takes {model.main_input_name}, and qtool has only text, images and sound. "
                "Use a data-free --method, such as int4, with --no-eval."
            )
        has_decoder = "decoder_input_ids" in inspect.signature(model.forward).parameters
        return self._with_decoder_text(inputs, purpose) if has_decoder else inputs

    def with_general_text(self, inputs: Inputs, share: float) -> Inputs:
        """Mixes built-in text into the user's, since GPTQ on narrow data would cost the model its other skills."""
        is_own_text = inputs.origin and all(len(batch) == 1 for batch in inputs.batches)
        blends = share and is_own_text and self._skeleton.continues_text and not is_embedder(self._folder)
        return self._tokenizer.with_general_text(inputs, share) if blends else inputs

    def _vlm_inputs(self, purpose: Purpose, origin: Path | None, count: int | None, length: int | None) -> Inputs:
        if origin is None or not image_files(origin):
            text = self._tokenizer.windows(purpose, origin, count, length)
            return text if origin else replace(text, lacking="a folder of images")
        images = image_prompts(self._folder, self._skeleton, purpose, origin, count)
        if purpose == "evaluation":
            return images
        # Prompts are short, and what the model then writes is text, so that must be calibrated on too.
        text = self._tokenizer.windows(purpose, None, count, length)
        description = f"{images.description}, and {text.description}"
        batches = [*images.batches, *text.batches]
        return replace(images, batches=batches, description=description, tokens=images.tokens + text.tokens, labels=[])

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder, self._skeleton, self._column)

    def _with_decoder_text(self, inputs: Inputs, purpose: Purpose) -> Inputs:
        if "input_ids" in inputs.batches[0]:
            texts = [batch["input_ids"] for batch in inputs.batches]
            told = "the same text"
        else:
            captions = torch.tensor(self._tokenizer.encode(builtin_text(purpose))).unfold(0, *[_CAPTION_TOKENS] * 2)
            texts = [captions[None, index * len(captions) // inputs.count] for index in range(inputs.count)]
            told = "unrelated built-in text"
        shifted = map(self._shifted, texts)
        batches = [batch | {"decoder_input_ids": ids} for batch, ids in zip(inputs.batches, shifted, strict=True)]
        if purpose == "evaluation" and inputs.labels:  # the float model's own transcripts take this text's place
            return replace(inputs, batches=batches)
        return replace(inputs, batches=batches, description=f"{inputs.description}; the decoder read {told}")

    def _shifted(self, ids: Tensor) -> Tensor:
        config = self._skeleton.model.config
        configs = config, config.get_text_config(decoder=True)
        starts = (getattr(each, "decoder_start_token_id", None) for each in configs)
        start = next((token for token in starts if token is not None), 0)
        return torch.nn.functional.pad(ids[:, :-1], (1, 0), value=start)
