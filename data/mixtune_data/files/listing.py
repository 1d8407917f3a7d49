"""From a source's `path` to its files, in a fixed order. What is left out is named."""

import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

from mixtune.errors import RunError, UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location
from mixtune.spec import SourceSpec
from mixtune_data.files.file import ARCHIVES, KINDS, READER_VERSION, DataFile
from mixtune_data.files.opening import open_stored
from mixtune_data.files.sidecars import is_clutter, without_clutter, without_sidecars
from mixtune_data.files.splits import NoSuchSplitError, are_splits, chosen_split, group_by_split, matches

_FORMATS = ", ".join(KINDS)
_MAX_VALIDATION_BYTES = 4 << 20


@dataclass(frozen=True)
class Listing:
    files: list[DataFile]
    revision: str | None = None
    """The commit, for a dataset on the Hub."""
    warnings: list[str] = field(default_factory=list)
    left_out: list[DataFile] = field(default_factory=list)
    """The other splits' files, and those that describe the data."""
    validation: list[DataFile] = field(default_factory=list)
    """A folder's validation split, if it is small and the source names no other rows to evaluate on."""
    glob: str | None = None
    """The path as messages show it, if it is one."""


def list_files(path: str, source: SourceSpec) -> Listing:
    listing = _listed(path, source)
    return _split_of_glob(listing, listing.glob, source) if listing.glob else listing


def _listed(path: str, source: SourceSpec) -> Listing:
    require_allowed(path if "://" in path else str(Location(path)))
    if path.startswith("hf://"):
        listing = _on_hub(path, source)
    elif source.revision is not None:
        raise UserError("revision works only with a dataset on the Hub (hf://datasets/...). Remove it.")
    elif path.startswith(("http://", "https://")):
        listing = _on_web(path, source)
    else:
        listing = _in_storage(path, source)
    for file in (*listing.files, *listing.validation):
        require_allowed(file.url)
    files, validation = (
        [replace(file, reader_version=READER_VERSION) for file in some] for some in (listing.files, listing.validation)
    )
    return replace(listing, files=files, validation=validation)


def list_eval_files(path: str, source: SourceSpec) -> Listing:
    """A folder or dataset with splits gives its validation split, or else its test split."""
    same_dataset = path.split("/")[:5] == source.path.split("/")[:5] and path.startswith("hf://")
    settings = {
        "subset": source.subset if path.rstrip("/") == source.path.rstrip("/") else None,
        "revision": source.revision if same_dataset else None,
    }
    for split in ("validation", "test"):
        with suppress(NoSuchSplitError):
            return _listed(path, source.model_copy(update=settings | {"split": split}))
    return _listed(path, source.model_copy(update=settings | {"split": "train"}))


def with_earlier(listing: Listing, earlier: list[DataFile]) -> list[DataFile]:
    """A run goes on with the files that it started with, also those that a listing now leaves out."""
    names = {file.name for file in earlier}
    files = listing.files + [file for file in listing.left_out if file.name in names]
    if any(file.reader_version < 3 for file in earlier):
        unknown_then = (one for one in files if one.kind == "extracted" or one.suffix == ".markdown" or is_clutter(one))
        left_out = {file.name for file in unknown_then} - names
        return [file for file in files if file.name not in left_out]
    return files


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
    from mixtune_data.files.hub import HubDataset

    dataset = HubDataset(url, source.revision)
    path = dataset.path
    if path and (named := dataset.files_at(path)):
        listing = _one_file(named[0], source)
    elif _split_glob(path)[1]:
        listing = _matching(dataset.matching([path]), path, url)
    elif path or (not dataset.has_subsets and (source.subset or dataset.files_at("dataset_dict.json", "state.json"))):
        folder = "/".join(filter(None, (path, source.subset)))
        about = (str(PurePosixPath(folder, name)) for name in ("dataset_dict.json", "dataset_info.json"))
        files = dataset.matching(["**"], folder) + dataset.files_at(*about)
        listing = _of_one_format(_in_folder(_below(files, path), url, source))
    else:
        files, are_declared = dataset.split(source.subset, source.split)
        listing = _readable(files, url)
        return replace(listing if are_declared else _of_one_format(listing), revision=dataset.commit)
    return replace(listing, files=dataset.with_class_names(listing.files, source.subset), revision=dataset.commit)


def _of_one_format(listing: Listing) -> Listing:
    from mixtune_data.files.hub import of_one_format

    files = of_one_format(listing.files)
    others = sorted({file.name for file in listing.files} - {file.name for file in files})
    warning = f"Only the dataset's main format is read, so not {some_of(others)}. A glob as the path picks others."
    return replace(listing, files=files, warnings=listing.warnings + [warning] * bool(others))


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
    if file.suffix in ARCHIVES:
        from mixtune_data.files.archives import members

        return _in_folder(members(file), file.name, source)
    if file.suffix and file.suffix not in KINDS:
        raise UserError(f"{file.name} is in no format that mixtune reads. Save it as one of: {_FORMATS}.")
    if source.subset is not None or source.split != "train":
        raise NoSuchSplitError(f"{file.name} is one file, so it has no splits or subsets. Remove split and subset.")
    return Listing([file])


def _matching(files: Iterable[DataFile], pattern: str, path: str) -> Listing:
    found = [file for file in files if matches(file.name, pattern)]
    if not found:
        raise UserError(f"No file matches {path}.")
    return replace(_readable(found, path), glob=path)


def _split_of_glob(listing: Listing, path: str, source: SourceSpec) -> Listing:
    """A glob picks its own files, unless the source asks for a split of them."""
    if source.subset is not None and not path.startswith("hf://"):
        raise UserError(f"{path} is a glob, which has no subsets. Name the subset's folder in it, and remove subset.")
    folder = PurePosixPath(_split_glob(path)[0]).name
    names = [file.name for file in listing.files]
    splits = group_by_split(names) or dict.fromkeys(group_by_split([folder]) or ["train"], names)
    if source.split != "train":
        chosen = set(chosen_split(splits, source.split, path))
    elif "split" in source.model_fields_set and are_splits(splits, names):
        chosen = set(names).difference(*(some for split, some in splits.items() if split != "train"))
    else:
        return listing
    others = [file for file in listing.files if file.name not in chosen]
    remark = f"Only the {source.split} split is read, so not {some_of([file.name for file in others])}."
    files = [file for file in listing.files if file.name in chosen]
    return replace(listing, files=files, left_out=others, warnings=listing.warnings + [remark] * bool(others))


def _in_folder(files: list[DataFile], path: str, source: SourceSpec) -> Listing:
    if source.subset is not None and not (files := _below(files, source.subset)):
        raise UserError(f"{path} has no subset {source.subset}.")
    if saved := _saved_dataset(files, path, source):
        return Listing(saved)
    listing = _readable(files, path)
    rows = without_sidecars(listing.files)
    splits = group_by_split(names := [file.name for file in rows])
    warnings = listing.warnings
    if source.split == "train" and any(file.kind == "extracted" and " " in file.name for file in rows):
        splits = group_by_split([name for name in names if " " not in name.partition("/")[0]])  # Pump testing.pdf
    if source.split == "train" and not are_splits(splits, names):
        if "train" in splits and (others := [*splits.get("validation", []), *splits.get("test", [])]):
            warnings.append(f"All files are trained, also {some_of(others)}. A glob as the path picks fewer.")
        chosen, splits = set(names), {}
    else:
        chosen = set(chosen_split(splits or {"train": names}, source.split, path))
    if source.split == "train":  # A file that names no split is trained too, if it is like those that are.
        suffixes, in_splits = {file.suffix for file in rows if file.name in chosen}, set().union(*splits.values())
        chosen |= {file.name for file in rows if file.name not in in_splits and file.suffix in suffixes}
    left_out = [file for file in listing.files if file.name not in chosen]
    validation = _validation(left_out, splits, source)
    if about := sorted({file.name for file in left_out}.difference(names)):
        warnings.append(f"Not read, being about the data: {some_of(about)}. Rename one that holds rows.")
    if unread := sorted(set(names) - chosen - {file.name for file in validation}):
        advice = "To read all, end the path in /**."
        warnings.append(f"Only the {source.split} split is read, so not {some_of(unread)}. {advice}")
    return Listing([file for file in rows if file.name in chosen], None, warnings, left_out, validation)


def _validation(left_out: list[DataFile], splits: dict[str, list[str]], source: SourceSpec) -> list[DataFile]:
    if source.split != "train" or source.replay or source.holdout is not None or source.eval_path is not None:
        return []
    names = set(splits.get("validation", ()))
    files = [file for file in left_out if file.name in names]
    return files if 0 < sum(file.size for file in files) <= _MAX_VALIDATION_BYTES else []


def _saved_dataset(files: list[DataFile], path: str, source: SourceSpec) -> list[DataFile]:
    """The Arrow files of a `save_to_disk` folder, without the caches that lie beside them; none for another folder."""
    by_name = {file.name: file for file in files}
    prefix = ""
    if "dataset_dict.json" in by_name:
        splits = {name.partition("/")[0]: [name] for name in by_name if name.partition("/")[2] == "state.json"}
        prefix = chosen_split(splits, source.split, path)[0].removesuffix("state.json")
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
    files = sorted(without_clutter(list(files)), key=lambda file: _natural(file.name))
    known = [file for file in files if file.suffix in KINDS]
    unknown = [file.name for file in files if file.suffix not in KINDS]
    if not known:
        held = f"It holds {some_of(unknown)}; mixtune" if unknown else "mixtune"
        raise UserError(f"{path} holds no data files. {held} reads {_FORMATS}, also as .gz or .zst.")
    if cut := [file.name for file in known if not file.size and file.compression]:
        raise UserError(f"{some_of(cut)} is cut short: it has no bytes. Copy or download it again.")
    remarks = {"Not read, being in no known format": unknown, "Empty": [file.name for file in known if not file.size]}
    return Listing(known, None, [f"{remark}: {some_of(names)}." for remark, names in remarks.items() if names])


def _natural(name: str) -> tuple[list[str | int], str]:
    """Puts part-2 before part-10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def some_of(names: list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
