"""Pushes a model to the Hugging Face Hub in one commit, so that a push that fails leaves no half of it there."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

import httpx2
from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, ModelInfo, get_token
from huggingface_hub.errors import HfHubHTTPError

from mixtune.errors import RunError, UserError
from mixtune.runs import written
from mixtune.runs.folder import RunFolder
from mixtune.runs.summary import Pushed, Summary
from mixtune.runs.team_secrets import current_access, redacted, token_advice, use_team_secrets
from mixtune.spec import HubSpec, JobSpec
from mixtune.spec.export import Quantize
from mixtune_trainers.export.export import read_trained
from mixtune_trainers.export.published import write_published

_KEY = "export.hub"
_WEIGHTS = ("*.safetensors", "*.gguf", "*.bin", "*.pt", "*.pth", "*.onnx")
_REPLACED = (*written.MODEL_FILES, *written.GGUF_FILES, "additional_chat_templates/*")


def check_push(spec: JobSpec, warn: Callable[[str], None]) -> None:
    """Refuses a token or a repository before any training. A Hub that is away may be back by its end."""
    if spec.export.hub:
        try:
            _open_repository(spec.export.hub)
        except RunError as error:
            warn(f"{error} The push will be tried after the training.")


def push_run(
    folder: RunFolder,
    step: int,
    hub: HubSpec,
    *,
    merge: bool,
    quantize: Quantize | None,
    summary: Summary | None,
    on_progress: Callable[[], None] = lambda: None,
) -> Pushed:
    """The files are made anew from the checkpoint, so nothing that lies in the run's folders can go up with them."""
    if folder.read_spec().model.factory:
        raise UserError("The Hub takes a transformers model, and model.factory builds another.", _KEY)
    _open_repository(hub)
    with tempfile.TemporaryDirectory(prefix="mixtune-push-") as name:
        trained, place = read_trained(folder, step), Path(name)
        warnings = write_published(
            trained, place, hub, summary, merge=merge, quantize=quantize, on_progress=on_progress
        )
        files = {file.relative_to(place).as_posix(): file for file in sorted(place.rglob("*")) if file.is_file()}
        repository = _open_repository(hub)  # Again: hours may have passed.
        # An adapter that stayed beside new whole weights would be loaded in their place.
        stale = [old for old in _matching(repository, _REPLACED) if old not in files]
        with _explained(hub):
            api = HfApi()
            changes: list[CommitOperation] = [CommitOperationDelete(old) for old in stale]
            changes += [CommitOperationAdd(*pair) for pair in files.items()]
            commit = api.create_commit(hub.repo, changes, commit_message=f"Step {step} of a mixtune run")
    if repository.private and hub.public:
        warnings.append(f"{hub.repo} was private, and stays so, with its history. Make it public in its settings.")
    url = f"{api.endpoint}/{hub.repo}"
    return Pushed(repo=hub.repo, url=url, commit=commit.oid, private=bool(repository.private), warnings=warnings)


def _open_repository(hub: HubSpec) -> ModelInfo:
    """Creates it if need be, which is the only sure test of a token. Raises `RunError` if the Hub does not answer."""
    if (access := current_access()) and "hub" in access.shared:
        raise UserError(f"The operator's Hub token is only for reading. To push, {token_advice()}.", _KEY)
    use_team_secrets()
    if not get_token():
        raise UserError(f"Pushing to {hub.repo} needs a token that may write there: {token_advice()}.", _KEY)
    with _explained(hub):
        api = HfApi()
        api.create_repo(hub.repo, private=not hub.public, exist_ok=True)
        api.auth_check(hub.repo, write=True)
        repository = api.model_info(hub.repo)
    if not (repository.private or hub.public):
        advice = "Name another repository, or agree with --public or export.hub.public: true."
        raise UserError(f"{hub.repo} is public, so everyone would get the model. {advice}", _KEY)
    if _matching(repository, _WEIGHTS) and "mixtune" not in (repository.tags or ()):
        raise UserError(f"{hub.repo} holds a model that mixtune did not push. Name another repository.", _KEY)
    return repository


def _matching(repository: ModelInfo, patterns: tuple[str, ...]) -> list[str]:
    names = (file.rfilename for file in repository.siblings or ())
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


@contextmanager
def _explained(hub: HubSpec) -> Iterator[None]:
    try:
        yield
    except (httpx2.HTTPError, OSError, RuntimeError, ValueError) as error:
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        status = cause.response.status_code if isinstance(cause, HfHubHTTPError) else None
        said = redacted(str(getattr(cause, "server_message", None) or cause), {"HF_TOKEN": get_token() or ""})
        said = (said.strip().splitlines() or [type(cause).__name__])[0][:300].rstrip(".")
        if status in (401, 403, 404):
            advice = f"Check the owner's name, or {token_advice()} with a token that may write there."
            raise UserError(f"The Hub refuses writing to {hub.repo} ({said}). {advice}", _KEY) from None
        raise RunError(f"The Hub failed for {hub.repo} ({said}).") from None
