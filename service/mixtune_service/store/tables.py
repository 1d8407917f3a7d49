"""The schema. Every change here needs a migration in `migrations/versions`; a test compares the two."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    false,
)

schema = MetaData()

keys = Table(
    "keys",
    schema,
    Column("id", Text, primary_key=True),
    Column("secret_hash", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("admin", Boolean, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    UniqueConstraint("secret_hash", name="keys_by_hash"),
)

team_secrets = Table(
    "team_secrets",
    schema,
    Column("team", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("encrypted", Text, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("updated_by", Text),
)

files = Table(
    "files",
    schema,
    Column("number", Integer, primary_key=True),
    Column("id", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("filename", Text, nullable=False),
    Column("stored_name", Text, nullable=False),
    Column("is_folder", Boolean, nullable=False),
    Column("purpose", Text, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("touched_at", Double, nullable=False),
    UniqueConstraint("id", name="files_by_id"),
    Index("files_by_team", "team", "number"),
    Index("files_by_state", "state"),
    sqlite_autoincrement=True,
)

jobs = Table(
    "jobs",
    schema,
    Column("number", Integer, primary_key=True),
    Column("id", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("created_by", Text),
    Column("spec", JSON, nullable=False),
    Column("fine_tuning", JSON(none_as_null=True)),
    Column("idempotency_key", Text),
    Column("request_digest", Text),
    Column("status", Text, nullable=False),
    Column("reason", Text),
    Column("user_error", Boolean, nullable=False),
    Column("desired_state", Text, nullable=False),
    Column("stop_requested", Boolean, nullable=False),
    Column("deleted", Boolean, nullable=False),
    Column("device", Text),
    Column("attempt", Integer, nullable=False),
    Column("submitted", Boolean, nullable=False),
    Column("attempt_first_seq", BigInteger, nullable=False),
    Column("crashes", Integer, nullable=False),
    Column("stalled", Boolean, nullable=False, server_default=false()),
    Column("token_hash", Text),
    Column("last_seq", BigInteger, nullable=False),
    Column("step", BigInteger, nullable=False),
    Column("trained_tokens", BigInteger),
    Column("progress", Double, nullable=False),
    Column("eta_seconds", Double),
    Column("created_at", Double, nullable=False),
    Column("started_at", Double),
    Column("finished_at", Double),
    Column("output", Text),
    Column("heard_at", Double),
    Column("kind", Text, nullable=False, server_default="training"),
    Column("hardware", Text),
    Column("most_workers", Integer),
    Column("workers", Integer),
    Column("gpus", Integer, nullable=False, server_default="0"),
    Column("gpus_since", Double),
    Column("awaits_nodes", Boolean, nullable=False, server_default=false()),
    Column("price", Double),
    Column("gpu_seconds", Double, nullable=False, server_default="0"),
    Column("disk_bytes", BigInteger),
    Column("over_limit", Text),
    Column("estimate", JSON(none_as_null=True)),
    Column("queue_position", Integer),
    Column("expected_start", Double),
    Column("sweep", Text),
    Column("sweep_values", JSON(none_as_null=True)),
    Column("may_stop_early", Boolean, nullable=False, server_default=false()),
    Column("fell_behind", Text),
    UniqueConstraint("id", name="jobs_by_id"),
    Index("jobs_by_sweep", "sweep"),
    UniqueConstraint("team", "idempotency_key", name="jobs_by_idempotency_key"),
    Index("jobs_by_team", "team", "number"),
    Index("jobs_by_team_and_status", "team", "status", "number"),
    Index("jobs_by_status", "status", "number"),
    Index("jobs_by_deleted", "deleted", "number"),
    sqlite_autoincrement=True,
)

# The uploads and earlier jobs that a job reads, also through the job that it starts from.
needs = Table(
    "needs",
    schema,
    Column("job", Integer, ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True),
    Column("needed_id", Text, primary_key=True),
    Index("needs_by_needed", "needed_id"),
)

# OpenAI's `metadata`, in a form that a list can be filtered by.
labels = Table(
    "labels",
    schema,
    Column("job", Integer, ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Text, nullable=False),
)

events = Table(
    "events",
    schema,
    Column("job", Integer, ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True),
    Column("seq", BigInteger, primary_key=True, autoincrement=False),
    Column("type", Text, nullable=False),
    Column("body", Text, nullable=False),
)

tasks = Table(
    "tasks",
    schema,
    Column("id", Text, primary_key=True),
    Column("team", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("arguments", JSON, nullable=False),
    Column("status", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("leased_until", Double, nullable=False),
    Column("result", JSON(none_as_null=True)),
    Column("error", Text),
    Column("created_at", Double, nullable=False),
    Index("tasks_by_status", "status", "created_at"),
)

team_limits = Table(
    "team_limits",
    schema,
    Column("team", Text, primary_key=True),
    Column("gpus", Integer),
    Column("gpu_hours", Double),
    Column("disk_bytes", BigInteger),
    Column("priority", Integer),
)

# What each job has used in each month, up to its `gpus_since`. It outlives the job, or deleting would refund the hours.
usage = Table(
    "usage",
    schema,
    Column("month", Text, primary_key=True),
    Column("team", Text, primary_key=True),
    Column("job_id", Text, primary_key=True),
    Column("name", Text),
    Column("created_by", Text),
    Column("gpu_seconds", Double, nullable=False),
    Column("cost", Double),
)

speeds = Table(
    "speeds",
    schema,
    Column("job_id", Text, primary_key=True),
    Column("hardware", Text, nullable=False),
    Column("speed", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("speeds_by_hardware", "hardware", "created_at"),
)

webhooks = Table(
    "webhooks",
    schema,
    Column("id", Text, primary_key=True),
    Column("team", Text, nullable=False),
    Column("url", Text, nullable=False),
    Column("created_by", Text),
    Column("created_at", Double, nullable=False),
    Column("delivered_at", Double),
    Column("error", Text),
)

# Events that a webhook has yet to get.
deliveries = Table(
    "deliveries",
    schema,
    Column("id", Text, primary_key=True),
    Column("webhook", Text, ForeignKey("webhooks.id", ondelete="CASCADE"), nullable=False),
    Column("body", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("deliveries_by_due", "due_at"),
)
