"""A float model to read from: a folder, a bare weights file, or a hub repository fetched only as far as needed."""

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
from qtool.storage.model_config import ModelConfig
from qtool.storage.other_libraries import refuse_diffusers, refuse_timm
from qtool.storage.pickled import is_pickled
from qtool.storage.renaming import with_right_names
from qtool.storage.side_files import REPORT_FILE, is_card, is_wanted, matching_files, names_local_paths, sort_side_files


class HoldsAdapter(InputError):
    """Where whole weights lie beside it, nothing tells whether they have it merged in already."""

    def __init__(self, name: str = "", *, is_whole: bool = True) -> None:
        super().__init__(
            f"{name} holds both a whole model and an adapter ({ADAPTER_CONFIG_FILE}). To merge the adapter in, add "
            f"--adapter {name}. If the weights have it merged already, move the adapter's files out of the folder."
            if is_whole
            else f"{name} is an adapter, not a whole model. Give its base model, with --adapter {name}."
        )
        self.is_whole = is_whole


@dataclass(frozen=True)
class Source:
    name: str
    """The hub id, or the absolute path."""
    revision: str | None
    """The commit, for a hub id."""
    checkpoint: Checkpoint
    sizes: dict[str, int]
    side_files: list[str]
    left_out: dict[str, str]
    downloads: Downloads | None = None
    notes: list[str] = field(default_factory=list)
    adapter: str | None = None
    """The hub id or absolute path of one that is merged into the weights as they are read."""
    adapter_revision: str | None = None
    private_notes: list[str] = field(default_factory=list)
    """Those that may name a local path."""

    @property
    def is_bare(self) -> bool:
        """One weights file, with no config."""
        return CONFIG_FILE not in self.sizes

    @property
    def unadapted(self) -> "Source":
        """Without any adapter."""
        return self

    @property
    def folder(self) -> Path:
        return self.checkpoint.folder

    @property
    def weight_bytes(self) -> int:
        return sum(self.sizes[file] for file in self.checkpoint.weight_files)

    def stamp(self, file: str) -> tuple[str, int, int, str]:
        """Changes when the file does, and reads only samples: they tell apart two files of one size and date."""
        path = self.folder / file
        return file, path.stat().st_size, path.stat().st_mtime_ns, sampled_checksum(path)

    @property
    def identity(self) -> object:
        """Of what decides the quantized weights: the float ones, the config, and the model's own code."""
        if self.revision:
            return self.revision
        described = [file for file in self.side_files if file.endswith(".py")] + ([] if self.is_bare else [CONFIG_FILE])
        return [*map(self.stamp, self.checkpoint.weight_files), *(checksum(self.folder / file) for file in described)]

    def fetch_weights(self) -> None:
        if self.downloads:
            self.downloads.fetch_all()

    def fetching_weights(self) -> AbstractContextManager[None]:
        """Meanwhile, reading a tensor waits for its own file alone."""
        return self.downloads.in_the_background() if self.downloads else nullcontext()


def open_source(
    name: str | Path, revision: str | None = None, included: Sequence[str] = (), *, beside_an_adapter: bool = False
) -> Source:
    """Read a source's headers and small files, and none of its weights."""
    path = Path(name).expanduser()
    if not str(name).strip():
        raise InputError("The source is empty. Give a model folder or a hub id.")
    if path.exists() and revision:
        raise InputError(f"--revision is for hub ids, and {name} is on this disk. Drop the flag.")
    if (path / ADAPTER_CONFIG_FILE).is_file() and not beside_an_adapter:
        raise HoldsAdapter(str(name), is_whole=_is_whole({each.name for each in path.iterdir()}))
    if path.is_dir():
        return _open_folder(path.resolve(), str(path.resolve()), None, included)
    if path.exists():
        return _open_file(path.absolute())
    if not hub.is_repository_id(str(name)):
        raise InputError(f"There is no folder or file {name}, and that is not a hub id (owner/name). Check the path.")
    return _open_repository(str(name), revision, included, beside_an_adapter)


def folder_files(folder: Path, is_needed: Callable[[str], bool] = lambda file: True) -> dict[str, int]:
    """The size of each file below `folder`, by relative path. Hidden folders, such as .git, are not the model's."""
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
    refuse_diffusers(name, [path.name for path in folder.iterdir()])
    checkpoint = Checkpoint.open(folder)
    source = _source(name, revision, checkpoint, folder_files(folder, is_wanted), included, folder.joinpath)
    cards = [file for file in source.side_files if is_card(file) and not revision]
    asked_for = {file for pattern in included for file in matching_files(pattern, source.side_files)}
    private = [card for card in cards if card not in asked_for and names_local_paths(folder / card)]
    side_files = [file for file in source.side_files if file not in private]
    left_out = source.left_out | dict.fromkeys(private, "it names local paths")
    return replace(source, side_files=side_files, left_out=left_out)


def _open_file(path: Path) -> Source:
    if path.suffix.lower() != ".safetensors" and not is_pickled(path):
        raise InputError(f"{path} is not a .safetensors, .bin or .pt file. Give one, or a model's folder.")
    checkpoint = Checkpoint.of_one_file(path, read_header(path))
    return Source(str(path), None, checkpoint, {path.name: path.stat().st_size}, [], {})


def _open_repository(name: str, revision: str | None, included: Sequence[str], beside_an_adapter: bool) -> Source:
    try:
        commit, sizes, digests = hub.list_files(name, revision)
    except hub.Unreachable:
        cached = hub.cached_snapshot(name, revision)
        if cached is None:
            raise
        if (cached / ADAPTER_CONFIG_FILE).exists() and not beside_an_adapter:
            raise HoldsAdapter(name, is_whole=_is_whole({each.name for each in cached.iterdir()})) from None
        return _open_folder(cached, name, cached.name, included)
    if ADAPTER_CONFIG_FILE in sizes and not beside_an_adapter:
        raise HoldsAdapter(name, is_whole=_is_whole(sizes))
    refuse_diffusers(name, sizes)
    _require_config(name, sizes)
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
    source = _source(name, commit, replace(checkpoint, fetch=downloads.fetch), sizes, included, fetch)
    for file in source.side_files:
        fetch(file)
    return replace(source, downloads=downloads)


def _source(
    name: str,
    revision: str | None,
    checkpoint: Checkpoint,
    sizes: dict[str, int],
    included: Sequence[str],
    fetch: Callable[[str], Path],
) -> Source:
    _require_config(name, sizes)
    config = ModelConfig.read(checkpoint.folder)
    refuse_timm(name, config.settings)
    side_files, left_out = sort_side_files(sizes, checkpoint.weight_files, included, fetch)
    checkpoint, notes = with_right_names(checkpoint)
    source = Source(name, revision, checkpoint, sizes, side_files, left_out, notes=notes)
    quantization = config.quantization
    if quantization and REPORT_FILE in sizes:
        raise InputError(f"The model in {name} is already quantized, by qtool. Start from its float checkpoint.")
    decoders = [kind(checkpoint, quantization) for kind in DECODERS.values()] if isinstance(quantization, dict) else []
    decoder = next((each for each in decoders if each.applies()), None)
    if decoder is None and quantization:
        method = quantization.get("quant_method") if decoders else quantization
        raise InputError(
            f"The model in {name} is already quantized, by a scheme that qtool does not decode ({str(method)[:40]}). "
            "Start from its float checkpoint."
        )
    if decoder is None:
        return source
    return replace(source, checkpoint=_decoded(decoder), notes=[*notes, decoder.note])


def _decoded(decoder: Decoder) -> Checkpoint:
    try:
        decoded = decoder.decoded()
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise decoder.refusal(f"its config and its tensors disagree ({first_line(error)})") from error
    if decoded is decoder.checkpoint:
        raise decoder.refusal("its config says that it is already quantized, and none of its tensors is")
    # A tensor beside a decoded weight belongs to a scheme, and leaving it out would change the model.
    owners = {
        name.rpartition(".")[0] for name in decoded.specs if name.endswith(".weight") and decoded.is_derived(name)
    }
    for name in decoded.specs:
        owner, _, part = name.rpartition(".")
        if owner in owners and part not in ("weight", "bias") and not decoded.is_derived(name):
            raise decoder.refusal(f"qtool does not know what {name} does")
    return decoded


def _is_whole(files: Collection[str]) -> bool:
    return CONFIG_FILE in files and any(file in files for file in WEIGHT_FILES)


def _require_config(name: str, sizes: dict[str, int]) -> None:
    if CONFIG_FILE not in sizes:
        raise InputError(f"{name} has no {CONFIG_FILE}. Give a whole model, as `save_pretrained` writes it.")
