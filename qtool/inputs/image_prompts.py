"""Builds image-and-prompt inputs for a vision-language model, with its own processor and chat template."""

from pathlib import Path
from typing import Any

from qtool.common.errors import InputError, abridged, first_line
from qtool.common.validation import read_text
from qtool.inputs.batches import Inputs, Purpose
from qtool.inputs.media import IMAGE_SUFFIXES, opened, preprocessor, read_image
from qtool.inputs.rows import files_in
from qtool.model.streaming.stream import Batch
from qtool.model.structure.skeleton import Skeleton
from qtool.numeric.sampling import evenly

_DEFAULT_COUNTS = {"calibration": 32, "evaluation": 16}
_DEFAULT_PROMPTS = ("Describe this image in detail.", "What is in this picture?", "What colours and shapes do you see?")
_LONGEST_SIDE = 768
"""The size to which images are shrunk. They are not tiled, as each tile costs a pass through the vision tower."""
_PROMPT_LIMIT_BYTES = 1 << 20


def image_files(origin: Path) -> list[Path]:
    if origin.is_dir():
        return files_in(origin, IMAGE_SUFFIXES)
    return [origin] if origin.exists() and origin.suffix.lower() in IMAGE_SUFFIXES else []


def image_prompts(folder: Path, skeleton: Skeleton, purpose: Purpose, origin: Path, count: int | None) -> Inputs:
    """Loads images, each with a prompt: the .txt file of the same name, or else a general question."""
    processor = preprocessor("AutoProcessor", folder, skeleton.trusted)
    files = image_files(origin)
    if getattr(getattr(processor, "image_processor", None), "do_image_splitting", False):
        processor.image_processor.do_image_splitting = False
    batches = []
    labels = []
    for index, file in enumerate(evenly(files, count or _DEFAULT_COUNTS[purpose])):
        beside = [path for path in (file.with_suffix(".txt"), file.with_suffix(".TXT")) if path.is_file()]
        own = read_text(beside[0], "prompt", _PROMPT_LIMIT_BYTES).strip() if beside else ""
        prompt = own or _DEFAULT_PROMPTS[index % len(_DEFAULT_PROMPTS)]
        batches.append(_batch(processor, file, prompt))
        labels.append(f"{file.name}: {prompt}")
    description = f"{len(batches)} images with prompts from {origin}"
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    read = {path for file in files for path in (file, file.with_suffix(".txt"), file.with_suffix(".TXT"))}
    unread = [str(file.relative_to(origin)) for file in files_in(origin) if file not in read]
    note = f"Only images and their prompts are read from the {purpose} folder. Not read: {abridged(unread, 8)}."
    notes = [note] if unread else []
    return Inputs(batches, description, str(origin.resolve()), tokens, len(files), notes, labels=labels)


def _batch(processor: Any, file: Path, prompt: str) -> Batch:
    image = opened(read_image, file)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}
    try:
        made = processor.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    except Exception as error:  # a template is the model's own program, and raises what it likes
        raise InputError(f"The model's processor fails on {file} ({first_line(error)[:120]}). Use text.") from error
    if not any(part.is_floating_point() for part in made.values()):
        raise InputError(f"The model's processor drops {file}. Add its preprocessor_config.json, or use text.")
    return {"input_ids": made["input_ids"], **made}
