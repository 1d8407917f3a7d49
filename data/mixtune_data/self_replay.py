"""Whether a job holds the model to its own answers, and the user's requests among them."""

from collections.abc import Sequence

from mixtune.errors import UserError
from mixtune.runs.confinement import require_allowed
from mixtune.runs.storage import Location
from mixtune.spec import JobSpec, SelfReplaySpec
from mixtune_data.mix.schedule import watched_sources
from mixtune_data.plan import SourcePlan

KEPT = (
    "Self-replay keeps the base model's answers to other questions than yours. "
    "For a new voice or format in every answer, set `self_replay: false`."
)
MOST_PROMPTS, _MOST_BYTES = 2000, 4 << 20


def client_sources(spec: JobSpec, sources: Sequence[SourcePlan]) -> list[SourcePlan]:
    watched = watched_sources(spec)
    return [one for one in sources if not spec.sources[one.index].replay and one.name not in watched]


def is_supervised(spec: JobSpec, sources: Sequence[SourcePlan]) -> bool:
    return all(one.objective == "sft" for one in client_sources(spec, sources))


def settings_for(spec: JobSpec, sources: Sequence[SourcePlan], *, chat_model: bool) -> SelfReplaySpec | None:
    """Unless the spec says, it is on when a model with a chat template of its own is tuned on conversations."""
    if spec.self_replay is None:
        chats = any(source.chat for source in client_sources(spec, sources))
        return SelfReplaySpec() if chat_model and chats and spec.model.factory is None else None
    if spec.self_replay and not chat_model:
        raise UserError("self_replay needs a chat model, and this one has no chat template. Remove it.", "self_replay")
    return spec.self_replay or None


def own_prompts(spec: JobSpec) -> list[str]:
    if not spec.self_replay or (path := spec.self_replay.prompts) is None:
        return []
    key, file = "self_replay.prompts", Location(path)
    require_allowed(path, key)
    if not file.is_file():
        raise UserError(f"{key}: {path} is no file. Give a text file with one request a line.", key)
    if file.size() > _MOST_BYTES:
        raise UserError(f"{key}: {path} is larger than {_MOST_BYTES >> 20} MiB. Keep a sample of it.", key)
    try:
        lines = file.read_bytes().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise UserError(f"{key}: {path} is not UTF-8 text. Save it as UTF-8, with one request a line.", key) from None
    prompts = list(dict.fromkeys(line.strip() for line in lines if line.strip()))
    if not 0 < len(prompts) <= MOST_PROMPTS:
        raise UserError(f"{key}: {path} has {len(prompts):,} requests. Give from 1 to {MOST_PROMPTS:,}.", key)
    if all(prompt.startswith("{") for prompt in prompts) or file.name.lower().endswith((".csv", ".tsv", ".json")):
        raise UserError(f"{key}: {path} holds rows. Give a text file with one request a line, and nothing else.", key)
    return prompts
