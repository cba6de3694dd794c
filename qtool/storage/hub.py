"""The Hugging Face hub, with its failures turned into qtool's errors."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

import huggingface_hub
from filelock import FileLock
from huggingface_hub import constants, errors, try_to_load_from_cache
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
    http_backoff,
    httpx,
    validate_repo_id,
)

from qtool.common.errors import InputError, MachineError, first_line, raise_if_out_of_memory
from qtool.storage.checkpoint import ADAPTER_CONFIG_FILE, CONFIG_FILE, Header, header_from
from qtool.storage.disk import checksum
from qtool.storage.local_paths import hub_cache_of

_RETRIES = 2
_RETRY_SECONDS = 1


class Unreachable(MachineError):
    """The hub gave no answer about the model, good or bad."""


def is_repository_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def list_files(name: str, revision: str | None) -> tuple[str, dict[str, int], dict[str, str]]:
    """The commit that `revision` stands for, the size of each of its files, and the SHA-256 of the large ones."""
    api = f"{constants.ENDPOINT}/api/models/{name}"
    with _explained(name, revision):
        commit = next(_pages(f"{api}/revision/{quote(revision, safe='')}" if revision else api))["sha"]
        entries = [entry for page in _pages(f"{api}/tree/{commit}?recursive=true") for entry in page]
    files = [entry for entry in entries if entry["type"] == "file"]
    for path in (PurePosixPath(file["path"]) for file in files):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{name} lists {path}, which is outside its own folder. Do not use this model.")
    sizes = {file["path"]: file["size"] for file in files}
    return commit, sizes, {file["path"]: file["lfs"]["oid"] for file in files if file.get("lfs")}


def download(name: str, commit: str, file: str, digest: str | None = None, retries: int = _RETRIES) -> Path:
    """The library resumes a broken transfer. It checks only a file's size, and gives up on a busy server."""
    try:
        with _explained(name, commit):
            path = Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except Unreachable as error:
        if not (retries and isinstance(error.__cause__, errors.HfHubHTTPError)):
            raise
    except RuntimeError as error:  # all that hf_xet raises, which fetches most large files
        raise_if_out_of_memory(error)
        if not retries:
            advice = "Check the network and the disk, then run again; HF_HUB_DISABLE_XET=1 downloads by plain HTTP."
            raise Unreachable(f"Cannot fetch {file} of {name} ({first_line(error)[:160]}). {advice}") from error
    except OSError as error:
        if "Consistency check" not in str(error):  # the library's word for a file of the wrong size
            raise
    else:
        if digest is None or checksum(path) == digest:
            return path
        for spoilt in {path.resolve(), path}:
            spoilt.unlink()
    if not retries:
        raise MachineError(f"{file} of {name} arrived damaged {_RETRIES + 1} times. Check the network, then run again.")
    return download(name, commit, file, digest, retries - 1)


def remove_partial_downloads(name: str, own_digest: str | None = None) -> None:
    """Removes the temporary files of a model's interrupted downloads, which the library never resumes.

    One that a live process is writing stays, unless it has `own_digest`.
    """
    cache = hub_cache_of(name)
    for partial in cache.glob("blobs/*.*.incomplete"):
        digest = partial.name.partition(".")[0]
        lock = FileLock(cache.parent / ".locks" / cache.name / f"{digest}.lock", timeout=0)
        with suppress(OSError), nullcontext() if digest == own_digest else lock:  # a Timeout is an OSError
            partial.unlink()


def read_header(name: str, commit: str, file: str, retries: int = _RETRIES) -> Header:
    """Reads a weight file's header by a range request, which the library does not retry."""
    try:
        with _explained(name, commit):
            found = huggingface_hub.parse_safetensors_file_metadata(name, file, revision=commit)
    except Unreachable as error:
        if not (retries and isinstance(error.__cause__, httpx.HTTPError)):
            raise
        time.sleep(_RETRY_SECONDS)
        return read_header(name, commit, file, retries - 1)
    return header_from({key: (tensor.dtype, tensor.shape) for key, tensor in found.tensors.items()})


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The cached copy of a revision. For the main branch, failing that, the newest that has weights."""
    configs = (try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG_FILE, ADAPTER_CONFIG_FILE))
    found = [Path(config).parent for config in configs if isinstance(config, str)]
    if revision in (None, constants.DEFAULT_REVISION):
        found += sorted((hub_cache_of(name) / "snapshots").glob("*"), key=lambda path: -path.stat().st_mtime)
    return next((folder for folder in found if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))), None)


def remember_revision(name: str, revision: str | None, commit: str) -> None:
    """So that it is found offline. A record that is there already leads to files that someone has, and stays."""
    record = hub_cache_of(name) / "refs" / (revision or constants.DEFAULT_REVISION)
    if revision != commit and ".." not in record.parts and not record.exists():
        with suppress(OSError):  # a cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(commit)


def _pages(url: str | None) -> Iterator[Any]:
    """Of the hub's API. `model_info` and `list_repo_tree` neither retry nor, for the second, time out."""
    while url:
        response = http_backoff(
            "GET", url, max_retries=_RETRIES, headers=build_hf_headers(), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        yield response.json()
        url = response.links.get("next", {}).get("url")


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.SafetensorsParsingError as error:
        raise InputError(f"The weights of {name} are damaged ({first_line(error)}). Try another --revision.") from error
    except (httpx.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            at = f" at revision '{revision}'" if revision else ""
            raise InputError(
                f"'{name}' is no folder here, and the hub has no such model{at} that you may read. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from error
        # A server's own words may repeat what it was sent, token included.
        cause = f"HTTP {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else first_line(error)
        raise Unreachable(
            f"Cannot fetch {name} from the hub ({cause}). Check the network and run again, or give a local folder."
        ) from error
