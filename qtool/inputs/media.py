"""Builds inputs from images, audio, or images with prompts (for a VLM), with the model's own preprocessor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from qtool.common.errors import InputError, abridged, first_line
from qtool.common.validation import read_text
from qtool.inputs.batches import Inputs, Purpose
from qtool.inputs.rows import files_in
from qtool.model.streaming.stream import Batch
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed
from qtool.numeric.sampling import evenly

MEDIA_INPUTS = ("pixel_values", "input_features", "input_values")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_DEFAULT_COUNTS = {"calibration": 64, "evaluation": 32}
_NOISE_COUNT = 8
_LONGEST_SECONDS = 30
_DEFAULT_PROMPTED_IMAGES = {"calibration": 32, "evaluation": 16}
_DEFAULT_PROMPTS = ("Describe this image in detail.", "What is in this picture?", "What colours and shapes do you see?")
_LONGEST_SIDE = 768
"""The size to which images are shrunk. They are not tiled, as each tile costs a pass through the vision tower."""
_PROMPT_LIMIT_BYTES = 1 << 20


def media_inputs(folder: Path, skeleton: Skeleton, purpose: Purpose, origin: Path | None, count: int | None) -> Inputs:
    """Loads images or audio. With no `origin` it uses seeded noise, which can only show that a model is broken."""
    main = skeleton.model.main_input_name
    medium = (_Images if main == "pixel_values" else _Sounds)(folder, skeleton.trusted)

    def batch(content: Any) -> Batch:
        return {main: medium.prepared(content)[main]}

    if origin is None:
        if purpose == "calibration":
            raise InputError(f"This model calibrates on {medium.name}. Give --calib a folder, or use --method int4.")
        random = np.random.default_rng(0)
        batches = [batch(medium.noise(random)) for _ in range(count or _NOISE_COUNT)]
        note = f"The evaluation used random noise, which shows little. Give a folder of {medium.name} with --eval."
        description = f"{len(batches)} {medium.name} of random noise"
        return Inputs(batches, description, None, notes=[note], lacking=f"a folder of {medium.name}")
    files = files_in(origin, medium.suffixes) if origin.is_dir() else [origin]
    if not files or files[0].suffix.lower() not in medium.suffixes:
        raise InputError(f"{origin} holds no {medium.name} ({', '.join(medium.suffixes)}). Give a folder with some.")
    wanted = count or _DEFAULT_COUNTS[purpose]
    taken = evenly(files, wanted)
    batches = [batch(_opened(medium.read, file)) for file in taken]
    note = f"{origin} holds {len(files)} {medium.name} for the {purpose}, not {wanted}."
    notes = [note] if len(files) < wanted else []
    description = f"{len(batches)} {medium.name} from {origin}"
    labels = [file.name for file in taken]
    return Inputs(batches, description, str(origin.resolve()), rows=len(files), notes=notes, labels=labels)


def image_files(origin: Path) -> list[Path]:
    if origin.is_dir():
        return files_in(origin, _IMAGE_SUFFIXES)
    return [origin] if origin.exists() and origin.suffix.lower() in _IMAGE_SUFFIXES else []


def image_prompts(folder: Path, skeleton: Skeleton, purpose: Purpose, origin: Path, count: int | None) -> Inputs:
    """Loads images, each with a prompt: the .txt file of the same name, or else a general question."""
    processor = preprocessor("AutoProcessor", folder, skeleton.trusted)
    files = image_files(origin)
    if getattr(getattr(processor, "image_processor", None), "do_image_splitting", False):
        processor.image_processor.do_image_splitting = False
    batches = []
    labels = []
    for index, file in enumerate(evenly(files, count or _DEFAULT_PROMPTED_IMAGES[purpose])):
        beside = [path for path in (file.with_suffix(".txt"), file.with_suffix(".TXT")) if path.is_file()]
        own = read_text(beside[0], "prompt", _PROMPT_LIMIT_BYTES).strip() if beside else ""
        prompt = own or _DEFAULT_PROMPTS[index % len(_DEFAULT_PROMPTS)]
        batches.append(_prompted_image(processor, file, prompt))
        labels.append(f"{file.name}: {prompt}")
    description = f"{len(batches)} images with prompts from {origin}"
    tokens = sum(batch["input_ids"].numel() for batch in batches)
    read = {path for file in files for path in (file, file.with_suffix(".txt"), file.with_suffix(".TXT"))}
    unread = [str(file.relative_to(origin)) for file in files_in(origin) if file not in read]
    note = f"Only images and their prompts are read from the {purpose} folder. Not read: {abridged(unread, 8)}."
    notes = [note] if unread else []
    return Inputs(batches, description, str(origin.resolve()), tokens, len(files), notes, labels=labels)


def _prompted_image(processor: Any, file: Path, prompt: str) -> Batch:
    image = _opened(_read_image, file)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    turn = {"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}
    try:
        made = processor.apply_chat_template(
            [turn], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    except Exception as error:  # a template is the model's own program, and raises what it likes
        cause = first_line(error)[:120]
        raise InputError(f"The model's processor fails on {file} ({cause}). Give text instead of images.") from error
    if not any(part.is_floating_point() for part in made.values()):
        raise InputError(f"The model's processor drops {file}. Add its preprocessor_config.json, or use text.")
    return {"input_ids": made["input_ids"], **made}


def _read_image(file: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


class _Images:
    name = "images"
    suffixes = _IMAGE_SUFFIXES
    read = staticmethod(_read_image)

    def __init__(self, folder: Path, trusted: bool) -> None:
        self._processor = preprocessor("AutoImageProcessor", folder, trusted)

    def noise(self, random: np.random.Generator) -> Any:
        from PIL import Image

        return Image.fromarray(random.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize((256, 256))

    def prepared(self, image: Any) -> Any:
        return self._processor(images=image, return_tensors="pt")


class _Sounds:
    name = "sounds"
    suffixes = (".wav", ".flac", ".ogg", ".mp3", ".opus", ".aiff")

    def __init__(self, folder: Path, trusted: bool) -> None:
        self._processor = preprocessor("AutoFeatureExtractor", folder, trusted)
        self._rate = self._processor.sampling_rate

    def read(self, file: Path) -> Any:
        import soundfile
        import soxr

        with soundfile.SoundFile(file) as sound:
            samples = sound.read(_LONGEST_SECONDS * sound.samplerate, dtype="float32", always_2d=True).mean(1)
            if len(samples) < sound.samplerate / 10:
                raise ValueError("it is shorter than a tenth of a second")
            return soxr.resample(samples, sound.samplerate, self._rate)

    def noise(self, random: np.random.Generator) -> Any:
        return random.normal(scale=0.1, size=4 * self._rate).astype(np.float32)

    def prepared(self, samples: Any) -> Any:
        return self._processor(samples, sampling_rate=self._rate, return_tensors="pt")


def preprocessor(auto_class: str, folder: Path, trusted: bool) -> Any:
    try:
        return getattr(transformers, auto_class).from_pretrained(folder, trust_remote_code=trusted)
    except Exception as error:  # each preprocessor fails in its own way
        raise CannotFeed(
            f"No usable preprocessor in {folder} ({first_line(error)[:120]}). "
            "Add the model's preprocessor_config.json, or use a data-free --method, such as int4, with --no-eval."
        ) from error


def _opened(read: Callable[[Path], Any], file: Path) -> Any:
    try:
        return read(file)
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"Cannot read {file} ({first_line(error)}). Fix or remove the file.") from error
