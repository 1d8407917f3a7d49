"""The documents' text as files, for a person to read, or to mend and train on."""

from pathlib import Path
from urllib.parse import quote

from mixtune.errors import UserError
from mixtune.spec import JobSpec
from mixtune_data.documents.extraction import document_of, extract_all
from mixtune_data.files.listing import list_files
from mixtune_data.plan import blaming


def save_texts(spec: JobSpec, folder: Path) -> None:
    """As `FOLDER/SOURCE/FILE.md`. The folder must be new or empty, so that no mended text is written over."""
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"--save-text {folder} is not empty. Name a new folder.")
        for index, source in enumerate(spec.sources):
            with blaming(source.name, index):
                files = [file for file in list_files(source.path, source).files if file.kind == "extracted"]
                extract_all(files, source.encoding)
                for file in files:
                    if text := document_of(file, source.encoding).text:
                        parts = [quote(source.name, safe=" "), *f"{file.name}.md".split("/")]
                        target = folder.joinpath(*(part for part in parts if part.strip(".")))
                        target.parent.mkdir(parents=True, exist_ok=True)
                        target.write_text(text + "\n", encoding="utf-8")
    except OSError as error:
        raise UserError(f"--save-text cannot write to {folder}: {error.strerror}.") from None
