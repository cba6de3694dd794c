"""Builds image and audio inputs with the model's own preprocessor."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from qtool.common.errors import InputError, first_line
from qtool.inputs.batches import Inputs, Purpose
from qtool.inputs.rows import files_in
from qtool.model.streaming.stream import Batch
from qtool.model.structure.skeleton import Skeleton
from qtool.model.tokenizer import CannotFeed
from qtool.numeric.sampling import evenly

IMAGE_INPUTS = ("pixel_values",)
SOUND_INPUTS = ("input_features", "input_values")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_DEFAULT_COUNTS = {"calibration": 64, "evaluation": 32}
_NOISE_COUNT = 8
_LONGEST_SECONDS = 30


def media_inputs(folder: Path, skeleton: Skeleton, purpose: Purpose, origin: Path | None, count: int | None) -> Inputs:
    """Loads images or audio. With no `origin` it uses seeded noise, which can only show that a model is broken."""
    main = skeleton.model.main_input_name
    medium = (_Images if main in IMAGE_INPUTS else _Sounds)(folder, skeleton.trusted)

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
        raise InputError(f"{origin} holds no {medium.name} ({', '.join(medium.suffixes)}), which this model takes.")
    wanted = count or _DEFAULT_COUNTS[purpose]
    taken = evenly(files, wanted)
    batches = [batch(opened(medium.read, file)) for file in taken]
    note = f"{origin} holds {len(files)} {medium.name} for the {purpose}, not {wanted}."
    notes = [note] if len(files) < wanted else []
    description = f"{len(batches)} {medium.name} from {origin}"
    labels = [file.name for file in taken]
    return Inputs(batches, description, str(origin.resolve()), rows=len(files), notes=notes, labels=labels)


def read_image(file: Path) -> Any:
    from PIL import Image, ImageOps

    with Image.open(file) as image:
        return ImageOps.exif_transpose(image).convert("RGB")


class _Images:
    name = "images"
    suffixes = IMAGE_SUFFIXES
    read = staticmethod(read_image)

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
            "Add the model's preprocessor_config.json, or use a data-free --method with --no-eval."
        ) from error


def opened(read: Callable[[Path], Any], file: Path) -> Any:
    try:
        return read(file)
    except Exception as error:  # each decoder fails in its own way
        raise InputError(f"Cannot read {file} ({first_line(error)}). Fix it or take it away.") from error
