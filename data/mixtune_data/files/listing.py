"""From a source's `path` to its files, in a fixed order. What is left out is named."""

import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from urllib.parse import unquote, urlsplit

from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location
from mixtune.spec import SourceSpec
from mixtune_data.files.file import KINDS, DataFile
from mixtune_data.files.opening import open_stored
from mixtune_data.files.splits import group_by_split, matches, standard_split

_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|changelog)(\.\w+)?|dataset_(infos?|dict)\.json|config\.json|_success")
_FORMATS = ", ".join(KINDS)


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    revision: str | None = None
    """The commit, for a dataset on the Hub."""
    warnings: list[str] = field(default_factory=list)


def list_files(path: str, source: SourceSpec) -> Listing:
    require_allowed(path if "://" in path else str(Location(path)))
    if path.startswith("hf://"):
        listing = _on_hub(path, source)
    elif source.revision is not None:
        raise UserError("revision works only with a dataset on the Hub (hf://datasets/...). Remove it.")
    elif path.startswith(("http://", "https://")):
        listing = _on_web(path, source)
    else:
        listing = _in_storage(path, source)
    for file in listing.files:
        require_allowed(file.url)
    return listing


def _in_storage(path: str, source: SourceSpec) -> Listing:
    try:
        location = Location(path)
        if location.is_file():
            return _one_file(DataFile(location.url, location.name, location.size()), source)
        folder, pattern = (location.url, "") if location.exists() else _split_glob(location.url)
        root = Location(folder)
        if not root.exists():
            hint = " For a dataset on the Hub, write hf://datasets/OWNER/NAME." if not root.parent.exists() else ""
            raise UserError(f"{location} does not exist.{hint}")
        require_allowed(root.url)
        sizes = _local_sizes(root.url, pattern) if root.local else root.files()
    except OSError as error:
        if isinstance(error, RunError):
            raise
        raise UserError(f"{path} cannot be listed: {error}") from None
    files = [DataFile(f"{root.url}/{name}", name, size) for name, size in sizes.items()]
    return _matching(files, pattern, path) if pattern else _in_folder(files, path, source)


def _local_sizes(root: str, pattern: str) -> dict[str, int]:
    """Unlike a bucket's listing, this goes no deeper than a glob reaches, and stops at a link that leads nowhere."""

    def stop(error: OSError) -> None:
        raise error

    deepest = pattern.count("/") if pattern and "**" not in pattern else None
    sizes = {}
    for folder, inner, names in os.walk(root, onerror=stop, followlinks=True):
        require_allowed(folder)
        below = os.path.relpath(folder, root).removeprefix(".")
        is_deepest = deepest is not None and (below.count("/") + 1 if below else 0) >= deepest
        inner[:] = [] if is_deepest else [name for name in inner if not name.startswith(".")]
        for name in (os.path.join(below, name) for name in names if not name.startswith(".")):
            if not pattern or matches(name, pattern):
                sizes[name] = os.path.getsize(os.path.join(root, name))
    return sizes


def _on_web(url: str, source: SourceSpec) -> Listing:
    from mixtune_data.files.web import shown, web_folder, web_size

    parts = urlsplit(url)
    folder, pattern = _split_glob(parts.path)
    if parts.query or not (pattern or url.endswith("/")):
        name = unquote(parts.path.rstrip("/").rpartition("/")[2]) or parts.hostname or ""
        return _one_file(DataFile(url, name, web_size(url)), source)
    links = web_folder(f"{parts.scheme}://{parts.netloc}{folder.rstrip('/')}/")
    with ThreadPoolExecutor(16) as pool:
        names = [name for name in links if not pattern or matches(name, pattern)]
        files = list(pool.map(lambda name: DataFile(links[name], name, web_size(links[name])), names))
    return _matching(files, pattern, shown(url)) if pattern else _in_folder(files, shown(url), source)


def _on_hub(url: str, source: SourceSpec) -> Listing:
    from mixtune_data.files.hub import choose_config, declared_splits, hub_dataset

    dataset = hub_dataset(url, source.revision)
    by_name = {file.name: file for file in dataset.files}
    if dataset.path in by_name:
        listing = _one_file(by_name[dataset.path], source)
    elif _split_glob(dataset.path)[1]:
        listing = _matching(dataset.files, dataset.path, url)
    elif dataset.path or not dataset.configs:
        listing = _in_folder(_below(dataset.files, dataset.path), url, source, on_hub=True)
    else:
        config = choose_config(dataset.configs, source.subset)
        files = {file.name: file for file in _below(dataset.files, config.get("data_dir") or "")}
        if (splits := declared_splits(config, files)) is None:
            listing = _in_folder(list(files.values()), url, source.model_copy(update={"subset": None}), on_hub=True)
        else:
            listing = _readable([files[name] for name in _chosen(splits, source, url)], url)
    return replace(listing, revision=dataset.commit)


def _split_glob(path: str) -> tuple[str, str]:
    """The folder before the first wildcard, and the pattern below it."""
    if not (wildcard := re.search(r"[*?\[]", path)):
        return path, ""
    cut = path.rfind("/", 0, wildcard.start()) + 1
    return path[:cut], path[cut:]


def _below(files: Iterable[DataFile], folder: str) -> list[DataFile]:
    prefix = folder.strip("/") + "/" if folder else ""
    return [replace(file, name=file.name.removeprefix(prefix)) for file in files if file.name.startswith(prefix)]


def _one_file(file: DataFile, source: SourceSpec) -> Listing:
    if file.suffix and file.suffix not in KINDS:
        raise UserError(f"{file.name} is in no format that mixtune reads. Save it as one of: {_FORMATS}.")
    if source.subset is not None or source.split != "train":
        raise UserError(f"{file.name} is one file, so it has no splits or subsets. Remove split and subset.")
    return Listing([file])


def _matching(files: Iterable[DataFile], pattern: str, path: str) -> Listing:
    found = [file for file in files if matches(file.name, pattern)]
    if not found:
        raise UserError(f"No file matches {path}.")
    return _readable(found, path)


def _in_folder(files: list[DataFile], path: str, source: SourceSpec, *, on_hub: bool = False) -> Listing:
    if source.subset is not None and not (files := _below(files, source.subset)):
        raise UserError(f"{path} has no subset {source.subset}.")
    if saved := _saved_dataset(files, path, source):
        return Listing(saved)
    listing = _readable(files, path)
    names = [file.name for file in listing.files]
    splits = group_by_split(names)
    # Elsewhere than on the Hub, a `staff-training.md` among other documents must not make them a dataset with splits.
    has_splits = bool(splits) if on_hub else "train" in splits and sum(map(len, splits.values())) == len(names)
    if source.split == "train" and not has_splits:
        if "train" in splits and (others := [*splits.get("validation", []), *splits.get("test", [])]):
            listing.warnings.append(f"All files are trained, also {some_of(others)}. A glob as the path picks fewer.")
        return listing
    chosen = set(_chosen(splits or {"train": names}, source, path))
    left_out = [name for name in names if name not in chosen and not on_hub]
    warning = f"Only the {source.split} split is read, so not {some_of(left_out)}. To read all, end the path in /**."
    return Listing(
        [file for file in listing.files if file.name in chosen], None, listing.warnings + [warning] * bool(left_out)
    )


def _chosen(splits: dict[str, list[str]], source: SourceSpec, path: str) -> list[str]:
    names = splits.get(source.split, splits.get(standard_split(source.split)))
    if names is None:
        raise UserError(f"{path} has no split {source.split}. Set the source's split to one of: {', '.join(splits)}.")
    return names


def _saved_dataset(files: list[DataFile], path: str, source: SourceSpec) -> list[DataFile]:
    """The Arrow files of a `save_to_disk` folder, without the caches that lie beside them; none for another folder."""
    by_name = {file.name: file for file in files}
    prefix = ""
    if "dataset_dict.json" in by_name:
        splits = {name.partition("/")[0]: [name] for name in by_name if name.partition("/")[2] == "state.json"}
        prefix = _chosen(splits, source, path)[0].removesuffix("state.json")
    elif not {"state.json", "dataset_info.json"} <= by_name.keys():
        return []
    try:
        with open_stored(by_name[f"{prefix}state.json"]) as state:
            names = [prefix + entry["filename"] for entry in json.load(state)["_data_files"]]
    except (ValueError, LookupError, TypeError):
        raise UserError(f"{prefix}state.json in {path} is damaged. Save the dataset again.") from None
    if missing := [name for name in names if name not in by_name]:
        raise UserError(f"{path} lacks {some_of(missing)}. Copy or save the dataset again.")
    return [by_name[name] for name in names]


def _readable(files: Iterable[DataFile], path: str) -> Listing:
    files = sorted((file for file in files if not _is_clutter(file.name)), key=lambda file: _natural(file.name))
    known = [file for file in files if file.suffix in KINDS]
    unknown = [file.name for file in files if file.suffix not in KINDS]
    if not known:
        held = f"It holds {some_of(unknown)}; mixtune" if unknown else "mixtune"
        raise UserError(f"{path} holds no data files. {held} reads {_FORMATS}, also as .gz or .zst.")
    if cut := [file.name for file in known if not file.size and file.compression]:
        raise UserError(f"{some_of(cut)} is cut short: it has no bytes. Copy or download it again.")
    remarks = {"Not read, being in no known format": unknown, "Empty": [file.name for file in known if not file.size]}
    return Listing(known, None, [f"{remark}: {some_of(names)}." for remark, names in remarks.items() if names])


def _is_clutter(name: str) -> bool:
    """Hidden files, an office program's lock files, and files that describe the data."""
    parts = name.split("/")
    return any(part.startswith((".", "~$", "__")) for part in parts) or bool(
        _ABOUT_THE_DATA.fullmatch(parts[-1].lower())
    )


def _natural(name: str) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def some_of(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
