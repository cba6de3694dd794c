"""Accesses the Hugging Face hub, and turns its failures into qtool's errors."""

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
    """Raised when the hub gives no answer about a model, not even a refusal."""


def is_repository_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def list_files(name: str, revision: str | None) -> tuple[str, dict[str, int], dict[str, str]]:
    """Returns the commit that `revision` resolves to, the size of each file, and the SHA-256 of each LFS file."""
    api = f"{constants.ENDPOINT}/api/models/{name}"
    with _hub_errors(name, revision):
        commit = next(_pages(f"{api}/revision/{quote(revision, safe='')}" if revision else api))["sha"]
        entries = [entry for page in _pages(f"{api}/tree/{commit}?recursive=true") for entry in page]
    files = [entry for entry in entries if entry["type"] == "file"]
    for path in (PurePosixPath(file["path"]) for file in files):
        if path.is_absolute() or ".." in path.parts:
            raise InputError(f"{name} lists {path}, which is outside its own folder. Do not use this model.")
    sizes = {file["path"]: file["size"] for file in files}
    return commit, sizes, {file["path"]: file["lfs"]["oid"] for file in files if file.get("lfs")}


def download(name: str, commit: str, file: str, digest: str | None = None, retries: int = _RETRIES) -> Path:
    """Downloads a file, adding the checksum and the retries on a busy server that huggingface_hub's download lacks."""
    try:
        with _hub_errors(name, commit):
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
        for damaged in {path.resolve(), path}:
            damaged.unlink()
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
        with _hub_errors(name, commit):
            found = huggingface_hub.parse_safetensors_file_metadata(name, file, revision=commit)
    except Unreachable as error:
        if not (retries and isinstance(error.__cause__, httpx.HTTPError)):
            raise
        time.sleep(_RETRY_SECONDS)
        return read_header(name, commit, file, retries - 1)
    return header_from({key: (tensor.dtype, tensor.shape) for key, tensor in found.tensors.items()})


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Returns a revision's cached folder, or None. For the main branch it falls back to the newest with weights."""
    configs = (try_to_load_from_cache(name, file, revision=revision) for file in (CONFIG_FILE, ADAPTER_CONFIG_FILE))
    found = [Path(config).parent for config in configs if isinstance(config, str)]
    if revision in (None, constants.DEFAULT_REVISION):
        found += sorted((hub_cache_of(name) / "snapshots").glob("*"), key=lambda path: -path.stat().st_mtime)
    return next((folder for folder in found if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))), None)


def remember_revision(name: str, revision: str | None, commit: str) -> None:
    """Records a revision's commit in the hub cache for offline use. An existing record leads to files, so it stays."""
    record = hub_cache_of(name) / "refs" / (revision or constants.DEFAULT_REVISION)
    if revision != commit and ".." not in record.parts and not record.exists():
        with suppress(OSError):  # a cache may be read-only
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(commit)


def _pages(url: str | None) -> Iterator[Any]:
    """Yields the pages of a hub API call, with the retries and timeout that `model_info` or `list_repo_tree` lack."""
    while url:
        response = http_backoff(
            "GET", url, max_retries=_RETRIES, headers=build_hf_headers(), timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        yield response.json()
        url = response.links.get("next", {}).get("url")


@contextmanager
def _hub_errors(name: str, revision: str | None) -> Iterator[None]:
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
                f"'{name}' is not a local folder, and the hub has no such model{at} that you may read. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from error
        # A server's own words may repeat what it was sent, token included.
        cause = f"HTTP {error.response.status_code}" if isinstance(error, errors.HfHubHTTPError) else first_line(error)
        raise Unreachable(
            f"Cannot fetch {name} from the hub ({cause}). Check the network and run again, or give a local folder."
        ) from error
