"""Whose Hub token and tracker keys a run of the service has: its team's, the operator's, or none.

Ray shows a job's environment to everyone who can list jobs. So the team's values lie encrypted in a file in storage,
the environment holds that file's key, and each process that needs them puts the two together.
"""

import functools
import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from mixtune.runs.storage import Location

Provider = Literal["hub", "wandb", "mlflow"]
SecretName = Literal[
    "HF_TOKEN", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_USERNAME", "MLFLOW_TRACKING_PASSWORD"
]

# A team sets no other variable: an address could lead the operator's key elsewhere, and others would run code.
PROVIDER_OF: dict[SecretName, Provider] = {
    "HF_TOKEN": "hub",
    "WANDB_API_KEY": "wandb",
    "MLFLOW_TRACKING_TOKEN": "mlflow",
    "MLFLOW_TRACKING_USERNAME": "mlflow",
    "MLFLOW_TRACKING_PASSWORD": "mlflow",
}
VARIABLE = "MIXTUNE_TEAM_SECRETS"

# Ray can override a node's variable, but not remove it. These are all the ways in which the Hub's client finds a token.
_NO_HUB_TOKEN = {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "", "HF_OIDC_RESOURCE": "", "HF_TOKEN_PATH": os.devnull}
_TRACKER_CREDENTIALS = re.compile(
    r"NETRC|WANDB_(API_KEY|IDENTITY_TOKEN_FILE|CREDENTIALS_FILE|CONFIG_DIR)|DATABRICKS_\w+"
    r"|MLFLOW_TRACKING_(TOKEN|USERNAME|PASSWORD|AUTH|AWS_SIGV4|CLIENT_CERT_PATH)"
)
_TEAM_CACHES = "mixtune-teams"


@dataclass(frozen=True)
class TeamAccess:
    team: str
    shared: tuple[Provider, ...] = ()
    """Where the run has whatever credentials the operator gave the cluster."""
    file: str | None = None
    """The team's own values, if it has any."""
    key: str = ""

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self)), **({} if "hub" in self.shared else _NO_HUB_TOKEN)}


def current_access() -> TeamAccess | None:
    """None in a run that has the rights of whoever started it."""
    if VARIABLE not in os.environ:
        return None
    fields = json.loads(os.environ[VARIABLE])
    return TeamAccess(**{**fields, "shared": tuple(fields["shared"])})


@functools.cache
def use_team_secrets() -> None:
    """Call before anything that talks to the Hub.

    The Hub's client serves a cached model even when the Hub refuses the token, so each token has a cache of its own.
    """
    if (access := current_access()) is None or "hub" in access.shared:
        return
    from huggingface_hub import constants

    token = _own_values(access).get("HF_TOKEN", "")
    os.environ["HF_TOKEN"] = token
    constants.HF_HUB_CACHE = str(_team_caches() / (f"team-{access.team}" if token else "anonymous"))


def token_advice() -> str:
    return "run `mixtune secrets set HF_TOKEN`" if current_access() else "set HF_TOKEN"


def withholds(provider: str) -> bool:
    """Whether this run must do without the operator's credentials there."""
    access = current_access()
    return access is not None and provider not in access.shared


def tracker_environment(tracker: str) -> dict[str, str]:
    """This process's environment, with the credentials that the run has for that tracker."""
    if (access := current_access()) is None or tracker in access.shared:
        return dict(os.environ)
    kept = {name: value for name, value in os.environ.items() if not _TRACKER_CREDENTIALS.fullmatch(name)}
    for name in kept.keys() & {"MLFLOW_TRACKING_URI", "WANDB_BASE_URL"}:
        kept[name] = re.sub(r"//[^/]*@", "//", kept[name], count=1)
    own = _own_values(access)
    return kept | {name: own[name] for name, provider in PROVIDER_OF.items() if provider == tracker and name in own}


def redacted(text: str, environment: Mapping[str, str]) -> str:
    """A library's error may quote the key that it was given."""
    for name in PROVIDER_OF:
        if (value := environment.get(name)) and name != "MLFLOW_TRACKING_USERNAME":
            text = text.replace(value, f"<{name}>")
    return text


def credential_places() -> tuple[str, ...]:
    """Where this machine keeps the operator's credentials, and what other teams' tokens have fetched."""
    from huggingface_hub import constants

    in_home = (Path.home() / name for name in (".netrc", ".mlflow", ".databrickscfg", ".config/wandb"))
    of_hub = (Path(constants.HF_HOME, name) for name in ("token", "stored_tokens", "hub", "xet", "mixtune"))
    return tuple(map(str, ("/proc", *in_home, *of_hub, _team_caches().parent, _team_caches())))


def _team_caches() -> Path:
    """Inside the operator's cache, whether or not this process has moved on to a team's."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE.partition(f"/{_TEAM_CACHES}/")[0], _TEAM_CACHES)


def _own_values(access: TeamAccess) -> dict[str, str]:
    if access.file is None:
        return {}
    from cryptography.fernet import Fernet

    return dict(json.loads(Fernet(access.key).decrypt(Location(access.file).read_bytes())))
