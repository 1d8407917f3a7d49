"""What a run may read when its spec came from an API caller instead of the machine's owner.

The service checks a spec's paths when it accepts the job, but folders, globs, links and redirects only unfold while
the run reads them. So the same rule travels to every process of the run in one environment variable.
"""

import json
import os
import re
from dataclasses import asdict, dataclass
from urllib.parse import unquote

from mixtune.errors import UserError
from mixtune.runs.team_secrets import credential_places, current_access

VARIABLE = "MIXTUNE_CONFINEMENT"


@dataclass(frozen=True)
class Confinement:
    """The Hub, and whatever lies under an allowed prefix. Where prefixes nest, the innermost decides."""

    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    code: bool = False
    judges: tuple[str, ...] = ()
    """The URLs under which a judge may be called."""

    def permits(self, place: str) -> bool:
        parts = _resolved_parts(place)
        if parts is None:
            return False
        closed = (*self.denied, *(credential_places() if current_access() else ()))
        return parts[0] == "hf" or _longest_match(parts, self.allowed) > _longest_match(parts, closed)

    def require(self, place: str, param: str | None = None) -> None:
        if not self.permits(place):
            raise UserError(
                f"This service may not read {place}, or the place that it leads to. Upload the file, or ask the "
                "operator to add its folder or URL to MIXTUNE_ALLOWED_PATHS.",
                param=param,
            )

    def require_judge(self, url: str, param: str) -> None:
        parts = _resolved_parts(url)
        if parts is None or re.search(r"[?#]", url) or not _longest_match(parts, self.judges):
            raise UserError(
                f"This service may not call the model at {url}. Ask the operator to add it to MIXTUNE_ALLOWED_JUDGES.",
                param=param,
            )

    def as_environment(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}


def current() -> Confinement | None:
    """None in a run that a person started with their own rights."""
    if VARIABLE not in os.environ:
        return None
    fields = json.loads(os.environ[VARIABLE])
    return Confinement(
        tuple(fields["allowed"]), tuple(fields["denied"]), fields["code"], tuple(fields.get("judges", ()))
    )


def require_allowed(place: str, param: str | None = None) -> None:
    """Call before opening any path or URL that a spec leads to, however indirectly."""
    if confinement := current():
        confinement.require(place, param)


def require_judge(url: str, param: str = "eval.judge.url") -> None:
    if confinement := current():
        confinement.require_judge(url, param)


def code_allowed() -> bool:
    confinement = current()
    return confinement is None or confinement.code


def _longest_match(parts: tuple[str, ...], prefixes: tuple[str, ...]) -> int:
    resolved = filter(None, map(_resolved_parts, prefixes))
    return max((len(prefix) for prefix in resolved if parts[: len(prefix)] == prefix), default=0)


def _resolved_parts(place: str) -> tuple[str, ...] | None:
    """Scheme, host and path segments, or None for a place that different readers could resolve differently."""
    if re.search(r"[\x00-\x1f]", place):
        return None
    scheme, is_url, rest = place.partition("://")
    if not is_url:
        return ("", *filter(None, os.path.realpath(place).split("/"))) if os.path.isabs(place) else None
    if "::" in re.sub(r"^\[[0-9a-f:]+\]", "", rest):  # fsspec chains file systems with "::"
        return None
    if scheme in ("http", "https"):
        rest = re.split(r"[?#]", rest)[0]
    elif re.search(r"\?.*=", rest):  # pyarrow takes another endpoint from a query
        return None
    host, _, path = rest.partition("/")
    while path != (decoded := unquote(path)):
        path = decoded
    segments = [segment for segment in re.split(r"[/\\]", path) if segment not in ("", ".")]
    if not scheme or any(segment.split(";")[0] == ".." for segment in (host, *segments)):
        return None
    return (scheme, host.lower(), *segments)
