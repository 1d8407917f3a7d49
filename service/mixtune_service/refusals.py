"""Reasons to refuse a request, beyond a plain mistake in it (`UserError`, which is a 400)."""

from mixtune.errors import UserError


class Refusal(UserError):
    status = 400
    code = "invalid_request"


class Unauthorized(Refusal):
    status = 401
    code = "invalid_api_key"


class Forbidden(Refusal):
    status = 403
    code = "forbidden"


class OverLimit(Refusal):
    status = 403
    code = "over_limit"


class NotFound(Refusal):
    """Also for what belongs to another team, so that ids reveal nothing."""

    status = 404
    code = "not_found"


class TooSlow(Refusal):
    status = 408
    code = "request_timeout"


class Conflict(Refusal):
    status = 409
    code = "conflict"


class TooLarge(Refusal):
    status = 413
    code = "too_large"


class UnsupportedMediaType(Refusal):
    status = 415
    code = "unsupported_media_type"


class QueueFull(Refusal):
    status = 429
    code = "queue_full"


class Unavailable(Refusal):
    status = 503
    code = "unavailable"
