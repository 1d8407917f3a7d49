"""A model from the Hub, in this node's cache. A commit that is already there costs no request."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

import httpx2

from mixtune.errors import UserError
from mixtune.runs.model_files import INDEX, SMALL_FILES, WEIGHT_ENTRIES, weight_files
from mixtune.runs.storage import Location
from mixtune.runs.team_secrets import token_advice, use_team_secrets


def hub_copy(repository: str, revision: str | None, *, weights: bool) -> Path:
    """The folder of one commit in the Hub's cache. Its name is that commit.

    Files are fetched by name. `snapshot_download` gives whatever the cache holds when it cannot list a commit.
    """
    from huggingface_hub import HfApi, errors, snapshot_download

    use_team_secrets()
    with _explained(repository, revision):
        commit = HfApi().resolve_revision(repository, revision=revision).resolved
        try:
            names = _listing(repository, commit)
        except (httpx2.TransportError, errors.OfflineModeIsEnabled):  # A cache that was filled for offline use.
            folder = Path(snapshot_download(repository, revision=commit, allow_patterns=[], local_files_only=True))
            files = weight_files(Location(folder))
            if weights and not (files and all((folder / name).exists() for name in files)):
                raise
            return folder
        small = [name for name in names if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
        if not small:
            raise UserError(f"{repository} holds no config and no tokenizer. Name a transformers model.", "model")
        folder = _download(repository, commit, small)
        if weights and (entry := next((name for name in WEIGHT_ENTRIES if name in names), None)):
            _download(repository, commit, weight_files(Location(folder)) if entry.endswith(INDEX) else [entry])
        return folder


def _listing(repository: str, commit: str) -> list[str]:
    """The files at the commit's top level."""
    from huggingface_hub import HfApi
    from huggingface_hub.constants import HF_HOME

    kept = Location(Path(HF_HOME, "mixtune", "listings", f"{commit}.json"))
    if kept.exists():
        return list(json.loads(kept.read_bytes()))
    info = HfApi().model_info(repository)  # A mirror may list only its newest commit, and not by its hash.
    if info.sha != commit:
        info = HfApi().model_info(repository, revision=commit)
    names = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
    with suppress(OSError):
        kept.write_bytes(json.dumps(names).encode())
    return names


def _download(repository: str, commit: str, names: Sequence[str]) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars  # type: ignore[attr-defined]

    with disable_progress_bars(), ThreadPoolExecutor(8) as pool:
        first, *_ = pool.map(lambda name: hf_hub_download(repository, name, revision=commit), names)
    return Path(first).parent


@contextmanager
def _explained(repository: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    page = f"https://huggingface.co/{repository}"
    away = (errors.LocalEntryNotFoundError, errors.RevisionResolutionError, errors.OfflineModeIsEnabled)
    try:
        yield
    except errors.GatedRepoError:
        fix = "check that HF_TOKEN is that account's" if os.environ.get("HF_TOKEN") else token_advice()
        raise UserError(f"{repository} is a gated model. Ask for access at {page}, and {fix}.", "model") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{repository} has no revision {revision!r}. See {page}.", "model.revision") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(
            f"The model {repository} is neither a folder nor a model on the Hub. Check the spelling; "
            f"for a private model, {token_advice()}.",
            "model",
        ) from None
    except (*away, httpx2.HTTPError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"The model {repository} is no folder, and could not be fetched from the Hub ({cause}). "
            "Check the name, the network and HF_TOKEN.",
            "model",
        ) from None
