"""The Hugging Face hub, with its failures turned into qtool's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx2
import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from qtool.errors import InputError, MachineError, first_line
from qtool.storage.checkpoint import CONFIG_FILE, Header, header_from

_TIMEOUT_SECONDS = 30


class Unreachable(MachineError):
    """The hub gave no answer about the model, good or bad."""


def is_repository_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return True


def list_files(name: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """The commit that `revision` stands for, and the size of each of its files."""
    with _explained(name, revision):
        commit = str(huggingface_hub.model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS).sha)
        entries = huggingface_hub.list_repo_tree(name, revision=commit, recursive=True)
        return commit, {entry.path: entry.size for entry in entries if isinstance(entry, huggingface_hub.RepoFile)}


def download(name: str, commit: str, file: str) -> Path:
    with _explained(name, commit):
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))


def read_header(name: str, commit: str, file: str) -> Header:
    """A weight file's header, by a range request."""
    with _explained(name, commit):
        tensors = huggingface_hub.parse_safetensors_file_metadata(name, file, revision=commit).tensors
    return header_from({key: (tensor.dtype, tensor.shape) for key, tensor in tensors.items()})


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    """The cached copy of a revision. With none named, the newest that has weights."""
    # Files are fetched by commit, which leaves no record of the branch in the cache.
    config = huggingface_hub.try_to_load_from_cache(name, CONFIG_FILE, revision=revision)
    found = [Path(config).parent] if isinstance(config, str) else []
    if revision is None:
        snapshots = Path(huggingface_hub.constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
        found += sorted(snapshots.glob("*"), key=lambda path: -path.stat().st_mtime)
    return next((folder for folder in found if any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))), None)


@contextmanager
def _explained(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except errors.SafetensorsParsingError as error:
        raise InputError(f"The weights of {name} are damaged ({first_line(error)}). Try another --revision.") from error
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
            at = f" at revision '{revision}'" if revision else ""
            raise InputError(
                f"'{name}' is no folder here, and the hub has no such model{at} that you may read. "
                "Check the spelling; for a private model, run `hf auth login`."
            ) from error
        raise Unreachable(
            f"Cannot fetch {name} from the hub ({first_line(error)}). Check the network, or give a local folder."
        ) from error
