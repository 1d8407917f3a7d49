"""From a checkpoint to a GGUF file: whole weights in a temporary folder, the converter, the quantiser, and a trial."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from transformers import AutoTokenizer

from mixtune.errors import RunError, UserError
from mixtune.runs import base_model
from mixtune.runs.model_files import CONFIG, read_json
from mixtune.runs.storage import Location
from mixtune.runs.summary import GgufSummary
from mixtune.spec import ModelSpec
from mixtune.spec.export import Quantize
from mixtune_data.tokenizer import load_tokenizer
from mixtune_trainers.export import configs
from mixtune_trainers.export.contents import Contents, Trained, half_contents
from mixtune_trainers.export.gguf import ollama, vocabulary
from mixtune_trainers.export.gguf.programs import VARIABLE, LlamaCpp, ProgramFailed
from mixtune_trainers.export.gguf.trial import try_file
from mixtune_trainers.export.tokenizer import SENTENCEPIECE, sentencepiece_file
from mixtune_trainers.export.weights import Files, write_files

_KEY = "export.gguf"


def check_convertible(model: ModelSpec) -> None:
    """Has the converter do all but the weights, which tells whether it knows the architecture and the tokenizer."""
    llama, tokenizer = LlamaCpp.find(), load_tokenizer(model)
    config = configs.dequantized(base_model.read_config(model))
    for part in (config, config.get("text_config") or {}):
        if "vocab_size" in part:
            part["vocab_size"] = max(part["vocab_size"], len(tokenizer))
    with tempfile.TemporaryDirectory(prefix="mixtune-gguf-") as name:
        folder = Path(name)
        tokenizer.save_pretrained(folder)
        (folder / CONFIG).write_bytes(configs.encoded(config))
        if pieces := sentencepiece_file(model):
            shutil.copyfile(pieces, folder / SENTENCEPIECE)
        vocabulary.adapt_for_converter(folder, tokenizer, model)
        _convert(llama, folder, folder / "vocabulary.gguf", "--vocab-only")


@contextmanager
def converted(
    trained: Trained, quantize: Quantize, on_progress: Callable[[], None]
) -> Iterator[tuple[Contents, GgufSummary]]:
    """The files can be written while this is open."""
    model, plan = trained.spec.model, trained.plan
    if model.factory:
        raise UserError("llama.cpp runs only its own architectures, and model.factory builds another.", _KEY)
    llama, contents = LlamaCpp.find(on_progress), half_contents(trained)
    with tempfile.TemporaryDirectory(prefix="mixtune-gguf-") as name:
        folder, half, file = Path(name, "model"), Path(name, "half.gguf"), Path(name, f"model-{quantize}.gguf")
        _require_room(name, 2 * 2 * sum(parameter.numel() for parameter in contents.module.parameters()))
        write_files(trained.tokenizer.files | contents.files, Location(folder))
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        generation = read_json(folder / "generation_config.json")
        vocabulary.adapt_for_converter(folder, tokenizer, model)
        _convert(llama, folder, half, "--model-name", "tuned")
        shutil.rmtree(folder)

        chat = plan.tokenizer.has_template or any(source.chat for source in plan.sources)
        stops, frame = trained.tokenizer.stops_with(generation.get("eos_token_id")), ollama.frame_of(tokenizer)
        warnings = []
        if chat and not (frame and frame.exact):
            warnings.append("Ollama cannot write every conversation as this chat template does. Prefer llama-server.")
        try:
            llama.quantize(half, file, quantize, vocabulary.metadata(tokenizer, stops, chat=chat))
            gguf = GgufSummary(file=file.name, quantize=quantize, bytes=file.stat().st_size, warnings=warnings)
            gguf = try_file(llama, trained, tokenizer, gguf, file, half, chat=chat)
        except ProgramFailed as error:
            raise RunError(f"llama.cpp cannot quantise or run the converted model: {error}.") from None
        half.unlink()
        ends = tokenizer.convert_ids_to_tokens(stops)
        modelfile = ollama.modelfile(file.name, frame if chat else None, ends, generation, plan.longest)
        files: Files = {"Modelfile": modelfile.encode(), file.name: Location(file).copy_to}
        yield replace(contents, files=files), gguf


def _require_room(folder: str, needed: int) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise RunError(
            f"The export needs {needed / 1e9:.1f} GB in {Path(folder).parent} for a while, and {free / 1e9:.1f} GB are "
            "free. Set TMPDIR to a folder on a larger disk."
        )


def _convert(llama: LlamaCpp, folder: Path, file: Path, *flags: str) -> None:
    try:
        llama.convert(folder, file, *flags)
    except ProgramFailed as error:
        cause = "it does not know this tokenizer" if "pre-tokenizer was not recognized" in str(error) else str(error)
        raise UserError(
            f"llama.cpp cannot convert this model to GGUF: {cause.replace(f'{folder}/', '')}. Do without GGUF, or set "
            f"{VARIABLE} to a newer build of llama.cpp that knows the model.",
            _KEY,
        ) from None
