"""`mixtune synthesize`: the written rows alone, into the folder that the run will use."""

from collections.abc import Callable, Iterator

from mixtune.errors import UserError
from mixtune.runs import base_model
from mixtune.runs.folder import RunFolder
from mixtune.spec import JobSpec
from mixtune_data.documents.extraction import extract_all
from mixtune_data.files.listing import list_files
from mixtune_data.plan import Problem, blaming
from mixtune_data.survey.warnings import material_warnings
from mixtune_data.synthesis.material import read_material
from mixtune_trainers.synthesis.synthesize import Synthesizer


def write_ahead(spec: JobSpec, folder: RunFolder, say: Callable[[str], None]) -> Iterator[tuple[str, list[Problem]]]:
    """Each source's file, with what is to be said about it."""
    sources = {index: source for index, source in enumerate(spec.sources) if source.synthesize}
    if not sources:
        raise UserError("No source asks for rows to be written. Add `synthesize: true` to one.", "sources")
    if folder.location.is_file():
        raise UserError(f"--output {folder} is a file. Give a folder.")
    if folder.checkpoints.children():
        raise UserError(f"{folder} holds a run that has trained on its rows. Choose another --output.")
    if any(source.synthesize and not source.synthesize.url for source in sources.values()):
        spec = spec.model_copy(update={"model": base_model.pin(spec.model)})
    for index, source in sources.items():
        with blaming(source.name, index):
            say(f"Reading {source.name}")
            listing = list_files(source.path, source)
            unread = extract_all(listing.files, source.encoding)
            material = read_material(listing.files, source, index, spec.seed)
            written = Synthesizer(spec, folder, say)(index, source, material)
        remarks = [Problem(source=source.name, message=one) for one in (*listing.warnings, *unread, *written.warnings)]
        yield written.files[0].url, [*material_warnings(source, material), *remarks]
