"""Datasets on the Hugging Face Hub: the files of a subset and split, at one commit."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import httpx2
from huggingface_hub import HfApi, RepoFile, constants, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mixtune.errors import UserError
from mixtune_data.files.file import DataFile
from mixtune_data.files.splits import matches, standard_split

_URL = re.compile(r"hf://datasets/(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?/?(?P<path>.*)")


@dataclass(frozen=True)
class HubDataset:
    commit: str
    path: str
    """What the URL names inside the repository: nothing, a folder, a file or a glob."""
    files: list[DataFile]
    configs: list[dict[str, Any]]
    """The subsets that the dataset's card declares."""


def _parse(url: str) -> re.Match[str]:
    parts = _URL.fullmatch(url)
    if parts is None or ".." in url.split("/"):
        raise UserError(f"{url} is no dataset on the Hub. Write hf://datasets/OWNER/NAME.")
    return parts


def download_request(url: str) -> tuple[str, dict[str, str]]:
    """The https URL and the headers that fetch one file of a listing."""
    parts = _parse(url)
    address = hf_hub_url(parts["repository"], parts["path"], repo_type="dataset", revision=parts["revision"])
    return address, build_hf_headers(library_name="mixtune")


def hub_dataset(url: str, revision: str | None) -> HubDataset:
    parts = _parse(url)
    repository, revision = parts["repository"], revision or unquote(parts["revision"] or "") or None
    page = f"{constants.ENDPOINT}/datasets/{repository}"
    try:
        info = HfApi().dataset_info(repository, revision=revision)
        tree = list(HfApi().list_repo_tree(repository, recursive=True, revision=info.sha, repo_type="dataset"))
    except RevisionNotFoundError:
        raise UserError(f"The dataset {repository} has no revision {revision}. See {page}.") from None
    except RepositoryNotFoundError:
        raise UserError(f"{page} does not exist, or needs access. Check the name, and set HF_TOKEN.") from None
    except (HfHubHTTPError, OfflineModeIsEnabled, httpx2.TransportError, ValueError) as error:
        raise UserError(f"{page} cannot be listed: {' '.join(str(error).split())}") from None
    root = f"hf://datasets/{repository}@{info.sha}"
    files = [DataFile(f"{root}/{entry.path}", entry.path, entry.size) for entry in tree if isinstance(entry, RepoFile)]
    configs = info.card_data.get("configs") if info.card_data else None
    return HubDataset(str(info.sha), parts["path"].strip("/"), files, configs or [])


def choose_config(configs: list[dict[str, Any]], subset: str | None) -> dict[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    if subset is None:
        defaults = (name for name, config in by_name.items() if config.get("default") or name == "default")
        subset = next(iter(by_name)) if len(by_name) == 1 else next(defaults, None)
    if subset not in by_name:
        problem = f"has no subset {subset}" if subset else "has several subsets"
        raise UserError(f"The dataset {problem}. Set the source's subset to one of: {', '.join(by_name)}.")
    return by_name[subset]


def declared_splits(config: dict[str, Any], names: Collection[str]) -> dict[str, list[str]] | None:
    """The files of each split, or None when the card leaves that to the files' names."""
    declared = config.get("data_files")
    if not declared:
        return None
    entries = declared if isinstance(declared, list) and isinstance(declared[0], dict) else [{"path": declared}]
    splits = {}
    for entry in entries:
        patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
        found = [name for name in names if any(matches(name, pattern) for pattern in patterns)]
        splits[standard_split(entry.get("split", "train"))] = found
    return splits
