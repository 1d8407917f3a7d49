"""Datasets on the Hugging Face Hub, at one commit. `datasets` says which files make up a subset and a split."""

import functools
import glob
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any, TypeVar

import httpx2
from huggingface_hub import HfApi, HfFileSystem, HfUri, RepoFile, constants, hf_hub_url, parse_hf_uri
from huggingface_hub.errors import OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from mixtune.errors import UserError
from mixtune.runs.team_secrets import token_advice, use_team_secrets
from mixtune_data.files.class_names import class_names_in
from mixtune_data.files.file import ClassNames, DataFile
from mixtune_data.files.sidecars import without_sidecars
from mixtune_data.files.splits import chosen_split, group_by_split
from mixtune_data.files.web import patiently

T = TypeVar("T")


def _parse(url: str) -> HfUri:
    try:
        uri = parse_hf_uri(url)
    except ValueError:
        uri = None
    if uri is None or uri.type != "dataset" or ".." in url.split("/") or "::" in url:
        raise UserError(f"{url} is no dataset on the Hub. Write hf://datasets/OWNER/NAME.")
    return uri


def download_request(url: str) -> tuple[str, dict[str, str]]:
    """The https URL and the headers that fetch one file of a listing."""
    use_team_secrets()
    uri = _parse(url)
    address = hf_hub_url(uri.id, uri.path_in_repo, repo_type="dataset", revision=uri.revision)
    return address, build_hf_headers(library_name="mixtune")


def _filesystem() -> HfFileSystem:
    """The one that `datasets` lists through, since fsspec shares them. It remembers what it has listed."""
    return HfFileSystem(endpoint=constants.ENDPOINT, token=None)


class HubDataset:
    def __init__(self, url: str, revision: str | None) -> None:
        use_team_secrets()
        uri = _parse(url)
        self.path = uri.path_in_repo.strip("/")
        """What the URL names inside the repository: nothing, a folder, a file or a glob."""
        self._name, self._revision, self.commit = uri.id, revision or uri.revision, ""
        info = self._ask(lambda: HfApi().dataset_info(uri.id, revision=self._revision))
        self.commit = str(info.sha)
        self._card: Any = info.card_data.to_dict() if info.card_data else {}  # type: ignore[no-untyped-call]
        self._root = f"hf://datasets/{uri.id}@{self.commit}"

    @property
    def has_subsets(self) -> bool:
        return bool(self._card.get("configs"))

    def _ask(self, request: Callable[[], T]) -> T:
        page = f"{constants.ENDPOINT}/datasets/{self._name}"

        def attempt() -> T:
            try:
                return request()
            except BaseException:
                _filesystem().invalidate_cache()  # It may hold the first pages of a listing as the whole of it.
                raise

        try:
            return patiently(attempt, answered_before=bool(self.commit))
        except RevisionNotFoundError:
            raise UserError(f"The dataset {self._name} has no revision {self._revision}. See {page}.") from None
        except RepositoryNotFoundError:
            raise UserError(f"{page} does not exist, or needs access. Check the name, and {token_advice()}.") from None
        except UserError:
            raise
        except (httpx2.HTTPError, OfflineModeIsEnabled, OSError, ValueError, TypeError, LookupError) as error:
            raise UserError(f"{page} cannot be listed: {' '.join(str(error).split())}") from None

    def _file(self, path: str, size: int) -> DataFile:
        return DataFile(f"{self._root}/{path}", path, size)

    def _inside(self, *parts: str) -> str:
        """fsspec would follow a URL, a `::` or an absolute path in a card to any place."""
        path = str(PurePosixPath(*parts))
        if ":/" in path or "::" in path or path.startswith("/") or ".." in path.split("/"):
            raise UserError(f"The card of {self._name} names {parts[-1]}, which is outside the dataset.")
        return path

    def files_at(self, *paths: str) -> list[DataFile]:
        """Those of these paths that are files."""
        found = self._ask(
            lambda: HfApi().get_paths_info(self._name, list(paths), revision=self.commit, repo_type="dataset")
        )
        return [self._file(entry.path, entry.size) for entry in found if isinstance(entry, RepoFile)]

    def matching(self, patterns: list[str], folder: str = "") -> list[DataFile]:
        """Only the folders that the patterns reach into are listed."""
        from datasets.data_files import contains_wildcards

        paths = [self._inside(folder, pattern) for pattern in patterns]
        # Given a plain name, `datasets` would take a failed request for a missing file.
        named = [path for path in paths if not contains_wildcards(path)]
        files = self.files_at(*named) if named else []
        if missing := set(named) - {file.name for file in files}:
            raise UserError(f"The card of {self._name} names {min(missing)}, which the dataset does not have.")
        for path in filter(contains_wildcards, paths):
            files += self._ask(functools.partial(self._resolve, path))
        return list(dict.fromkeys(files))

    def _resolve(self, pattern: str) -> list[DataFile]:
        from datasets.data_files import resolve_pattern

        try:
            urls = resolve_pattern(pattern, self._root)
        except FileNotFoundError:
            return []
        return [self._file(_parse(url).path_in_repo, _filesystem().info(url)["size"]) for url in urls]

    def split(self, subset: str | None, split: str) -> tuple[list[DataFile], bool]:
        """The files, and whether the card names them."""
        from datasets.data_files import EmptyDatasetError, get_data_patterns, sanitize_patterns

        subset, config = self._ask(lambda: self._config(subset))
        folder = self._inside(str(config.get("data_dir") or "").strip("/")).removesuffix(".")

        def patterns() -> dict[str, list[str]]:
            if config.get("data_files"):
                return dict(sanitize_patterns(config["data_files"]))
            try:
                splits = dict(sanitize_patterns(get_data_patterns(f"{self._root}/{folder}".rstrip("/"))))
            except EmptyDatasetError:
                return {"train": []}
            # Beside a folder `train/`, as in the Pile, `datasets` overlooks a file `val.jsonl.zst`.
            beside = group_by_split(
                [glob.escape(PurePosixPath(file.name).name) for file in self.matching(["*"], folder)]
            )
            return splits | {name: files for name, files in beside.items() if name not in splits and name != "train"}

        files = self.matching(chosen_split(self._ask(patterns), split, f"hf://datasets/{self._name}"), folder)
        return self.with_class_names(files, subset), bool(config.get("data_files"))

    def _config(self, subset: str | None) -> tuple[str | None, dict[str, Any]]:
        from datasets.utils.metadata import MetadataConfigs

        configs = MetadataConfigs.from_dataset_card_data(self._card)
        if not configs:
            return None, {}
        subset = subset or configs.get_default_config_name()
        if subset not in configs:
            problem = f"has no subset {subset}" if subset else "has several subsets"
            raise UserError(f"The dataset {problem}. Set the source's subset to one of: {', '.join(configs)}.")
        return subset, configs[subset]

    def with_class_names(self, files: list[DataFile], subset: str | None) -> list[DataFile]:
        if "class_label" not in str(self._card):
            return files
        names = self._ask(lambda: self._class_names(subset))
        return [replace(file, class_names=names) for file in files]

    def _class_names(self, subset: str | None) -> ClassNames:
        from datasets.info import DatasetInfosDict

        infos = DatasetInfosDict.from_dataset_card_data(self._card)
        info = next(iter(infos.values())) if subset is None and len(infos) == 1 else infos.get(subset or "default")
        features = info.features if info else self._config(subset)[1].get("features") if subset else None
        return class_names_in(features.to_dict()) if features else ()


def of_one_format(files: list[DataFile]) -> list[DataFile]:
    """A repository often holds its rows twice, and notes beside them. `datasets` reads the commonest format."""
    from datasets.load import infer_module_for_data_files_list

    def module(some: list[DataFile]) -> Any:
        return infer_module_for_data_files_list([PurePosixPath(file.name).name for file in some])

    candidates = without_sidecars(files)
    candidates = [file for file in candidates if not file.is_prose] or candidates
    commonest, _ = module(candidates)
    return [file for file in candidates if module([file])[0] == commonest] or files
