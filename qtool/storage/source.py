"""Opens the model to quantize: a folder, a bare weights file, or a hub repository fetched only as needed."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

from qtool.common.errors import InputError, first_line
from qtool.storage import hub
from qtool.storage.catalog import DECODERS
from qtool.storage.checkpoint import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    INDEX_FILES,
    WEIGHT_FILES,
    Checkpoint,
    Header,
    entry_file,
    read_header,
)
from qtool.storage.decoders.decoder import Decoder
from qtool.storage.disk import checksum, sampled_checksum
from qtool.storage.downloads import Downloads
from qtool.storage.local_paths import mentions_a_local_path
from qtool.storage.model_config import ModelConfig
from qtool.storage.pickled import is_pickled
from qtool.storage.renaming import with_right_names
from qtool.storage.side_files import REPORT_FILE, is_card, is_wanted, matching_files, sort_side_files

_OTHER_LIBRARY = (
    "qtool reads only the folders of transformers models. Give one of its .safetensors files, to quantize it as bare "
    "weights with a data-free --method, or load the model in Python and call qtool.quantize_module."
)


class HoldsAdapter(InputError):
    """Raised when a source is a PEFT adapter with no base model beside it."""


@dataclass(frozen=True)
class Source:
    name: str
    """The source's hub id or absolute path."""
    revision: str | None
    """The commit hash of a source on the hub, or None for a local one."""
    checkpoint: Checkpoint
    sizes: dict[str, int]
    side_files: list[str] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    downloads: Downloads | None = None
    notes: list[str] = field(default_factory=list)
    adapter: str | None = None
    """The hub id or absolute path of a LoRA adapter that is merged into the weights as they are read."""
    adapter_revision: str | None = None
    private_notes: list[str] = field(default_factory=list)
    """Notes for the user that may name a local path, and so stay out of the published report."""

    @property
    def is_bare(self) -> bool:
        """True if the source is a single weights file with no config."""
        return CONFIG_FILE not in self.sizes

    @property
    def unadapted(self) -> "Source":
        """The base model of this source, without any adapter merged in."""
        return self

    @property
    def folder(self) -> Path:
        return self.checkpoint.folder

    @property
    def weight_bytes(self) -> int:
        return sum(self.sizes[file] for file in self.checkpoint.weight_files)

    def stamp(self, file: str) -> tuple[str, int, int, str]:
        """Returns a cheap fingerprint of a file: name, size and date, and a sampled checksum in case those match."""
        path = self.folder / file
        return file, path.stat().st_size, path.stat().st_mtime_ns, sampled_checksum(path)

    @property
    def identity(self) -> object:
        """A fingerprint of all that decides the quantized weights: the float weights, config and remote code."""
        if self.revision:
            return self.revision
        described = [file for file in self.side_files if file.endswith(".py")] + ([] if self.is_bare else [CONFIG_FILE])
        return [*map(self.stamp, self.checkpoint.weight_files), *(checksum(self.folder / file) for file in described)]

    def fetch_weights(self) -> None:
        if self.downloads:
            self.downloads.fetch_all()

    def fetching_weights(self) -> AbstractContextManager[None]:
        """Returns a context in which weights download in the background, and a read waits only for its own file."""
        return self.downloads.in_the_background() if self.downloads else nullcontext()


def open_source(
    name: str | Path, revision: str | None = None, included: Sequence[str] = (), *, beside_an_adapter: bool = False
) -> Source:
    """Reads a source's headers and small files, and none of its weights."""
    path = Path(name).expanduser()
    if not str(name).strip():
        raise InputError("The source is empty. Give a model folder or a hub id.")
    if path.exists() and revision:
        raise InputError(f"--revision is for hub ids, and {name} is on this disk. Drop the flag.")
    if path.is_dir():
        _check_kind(str(name), {each.name for each in path.iterdir() if each.exists()}, beside_an_adapter)
        return _open_folder(path.resolve(), str(path.resolve()), None, included)
    if path.exists():
        return _open_file(path.absolute())
    if not hub.is_repository_id(str(name)):
        raise InputError(f"There is no folder or file {name}, and that is not a hub id (owner/name). Check the path.")
    return _open_repository(str(name), revision, included, beside_an_adapter)


def folder_files(folder: Path, is_needed: Callable[[str], bool] = lambda file: True) -> dict[str, int]:
    """Returns the size of each file below `folder`, by relative path. Hidden folders, such as .git, are skipped."""
    sizes = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        for path in (Path(parent, name) for name in files):
            file = path.relative_to(folder).as_posix()
            if path.is_file():
                sizes[file] = path.stat().st_size
            elif is_needed(file) and path.exists():
                raise InputError(f"{path} is a pipe or a device, not a file. Remove it.")
            elif is_needed(file):
                raise InputError(f"{path} is a link to a file that is gone. Restore the file or remove the link.")
    return sizes


def _open_folder(folder: Path, name: str, revision: str | None, included: Sequence[str]) -> Source:
    source = Source(name, revision, Checkpoint.open(folder), folder_files(folder, is_wanted))
    source = _as_model(source, included, folder.joinpath)
    asked_for = {file for pattern in included for file in matching_files(pattern, source.side_files)}
    cards = [file for file in source.side_files if is_card(file) and not revision and file not in asked_for]
    # Trainers write the paths of the base model and the data into the card.
    private = [card for card in cards if mentions_a_local_path((folder / card).read_text("utf-8", "replace"))]
    side_files = [file for file in source.side_files if file not in private]
    left_out = source.left_out | dict.fromkeys(private, "it names local paths")
    return replace(source, side_files=side_files, left_out=left_out)


def _open_file(path: Path) -> Source:
    if path.suffix.lower() != ".safetensors" and not is_pickled(path):
        raise InputError(f"{path} is not a .safetensors, .bin or .pt file. Give one, or a model's folder.")
    checkpoint = Checkpoint.of_one_file(path, read_header(path))
    return Source(str(path), None, checkpoint, {path.name: path.stat().st_size})


def _open_repository(name: str, revision: str | None, included: Sequence[str], beside_an_adapter: bool) -> Source:
    try:
        commit, sizes, digests = hub.list_files(name, revision)
    except hub.Unreachable:
        if (cached := hub.cached_snapshot(name, revision)) is None:
            raise
        _check_kind(name, {each.name for each in cached.iterdir() if each.exists()}, beside_an_adapter)
        return _open_folder(cached, name, cached.name, included)
    _check_kind(name, sizes, beside_an_adapter)
    folder = hub.download(name, commit, CONFIG_FILE).parent
    hub.remember_revision(name, revision, commit)
    if (entry := entry_file(sizes)) in INDEX_FILES:
        hub.download(name, commit, entry)

    def header_of(file: str) -> Header:
        if is_pickled(file):  # it has no header that could be fetched alone
            fetch(file)
        return read_header(folder / file) if (folder / file).exists() else hub.read_header(name, commit, file)

    def fetch(file: str) -> Path:
        return folder / file if (folder / file).exists() else hub.download(name, commit, file, digests.get(file))

    checkpoint = Checkpoint.from_headers(folder, sizes, header_of)
    downloads = Downloads(name, commit, folder, checkpoint.weight_files, digests)
    source = _as_model(Source(name, commit, replace(checkpoint, fetch=downloads.fetch), sizes), included, fetch)
    for file in source.side_files:
        fetch(file)
    return replace(source, downloads=downloads)


def _as_model(source: Source, included: Sequence[str], fetch: Callable[[str], Path]) -> Source:
    """Chooses a source's side files, corrects its tensor names, and decodes it if it is already quantized."""
    name = source.name
    config = ModelConfig.read(source.folder)
    if "pretrained_cfg" in config.settings and "model_type" not in config.settings:
        raise InputError(f"{name} is a timm model, and {_OTHER_LIBRARY}")
    side_files, left_out = sort_side_files(source.sizes, source.checkpoint.weight_files, included, fetch)
    checkpoint, notes = with_right_names(source.checkpoint)
    quantization = config.quantization
    if quantization and REPORT_FILE in source.sizes:
        raise InputError(f"The model in {name} is already quantized, by qtool. Start from its float checkpoint.")
    decoders = [kind(checkpoint, quantization) for kind in DECODERS.values()] if isinstance(quantization, dict) else []
    if decoder := next((each for each in decoders if each.applies()), None):
        checkpoint = _decoded(decoder)
        notes.append(
            f"The source is already quantized ({decoder.scheme}). Its decoded weights are the float model in every "
            "comparison. Rounding twice costs accuracy, so start from the original checkpoint if you can."
        )
    elif quantization:
        method = quantization.get("quant_method") if decoders else quantization
        raise InputError(
            f"The model in {name} is already quantized, by a scheme that qtool does not decode ({str(method)[:40]}). "
            "Start from its float checkpoint."
        )
    return replace(source, checkpoint=checkpoint, side_files=side_files, left_out=left_out, notes=notes)


def _decoded(decoder: Decoder) -> Checkpoint:
    try:
        decoded = decoder.decoded()
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise decoder.refusal(f"its config and its tensors disagree ({first_line(error)})") from error
    if decoded is decoder.checkpoint:
        raise decoder.refusal("its config says that it is already quantized, but none of its tensors is")
    # A tensor beside a decoded weight belongs to a scheme, and leaving it out would change the model.
    for name in decoded.specs:
        owner, _, part = name.rpartition(".")
        if decoded.is_derived(f"{owner}.weight") and part not in ("weight", "bias") and not decoded.is_derived(name):
            raise decoder.refusal(f"qtool does not know what {name} does")
    return decoded


def _check_kind(name: str, files: Collection[str], beside_an_adapter: bool) -> None:
    """Raises unless these are the files of a transformers model, and not of an adapter or a diffusers model."""
    if ADAPTER_CONFIG_FILE in files and not beside_an_adapter:
        if CONFIG_FILE not in files or not any(file in files for file in WEIGHT_FILES):
            raise HoldsAdapter(f"{name} is an adapter, not a whole model. Give its base model, with --adapter {name}.")
        raise InputError(  # nothing tells whether the weights have it merged in
            f"{name} holds both a whole model and an adapter ({ADAPTER_CONFIG_FILE}). To merge the adapter in, add "
            f"--adapter {name}. If the weights have it merged already, move the adapter's files out of the folder."
        )
    if "model_index.json" in files or any(file.startswith("diffusion_pytorch_model") for file in files):
        raise InputError(f"{name} is a diffusers model, and {_OTHER_LIBRARY}")
    if CONFIG_FILE not in files:
        raise InputError(f"{name} has no {CONFIG_FILE}. Give a whole model, as `save_pretrained` writes it.")
