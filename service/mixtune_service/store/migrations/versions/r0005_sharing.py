"""Teams' limits and usage, the speeds that estimates rest on, webhooks and sweeps."""

from alembic import op
from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, ForeignKey, Integer, Text, false

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    for column in (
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
    ):
        op.add_column("jobs", column)
    op.create_index("jobs_by_sweep", "jobs", ["sweep"])
    op.create_table(
        "team_limits",
        Column("team", Text, primary_key=True),
        Column("gpus", Integer),
        Column("gpu_hours", Double),
        Column("disk_bytes", BigInteger),
        Column("priority", Integer),
    )
    op.create_table(
        "usage",
        Column("month", Text, primary_key=True),
        Column("team", Text, primary_key=True),
        Column("job_id", Text, primary_key=True),
        Column("name", Text),
        Column("created_by", Text),
        Column("gpu_seconds", Double, nullable=False),
        Column("cost", Double),
    )
    op.create_table(
        "speeds",
        Column("job_id", Text, primary_key=True),
        Column("hardware", Text, nullable=False),
        Column("speed", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("speeds_by_hardware", "speeds", ["hardware", "created_at"])
    op.create_table(
        "webhooks",
        Column("id", Text, primary_key=True),
        Column("team", Text, nullable=False),
        Column("url", Text, nullable=False),
        Column("created_by", Text),
        Column("created_at", Double, nullable=False),
        Column("delivered_at", Double),
        Column("error", Text),
    )
    op.create_table(
        "deliveries",
        Column("id", Text, primary_key=True),
        Column("webhook", Text, ForeignKey("webhooks.id", ondelete="CASCADE"), nullable=False),
        Column("body", Text, nullable=False),
        Column("tries", Integer, nullable=False),
        Column("due_at", Double, nullable=False),
    )
    op.create_index("deliveries_by_due", "deliveries", ["due_at"])
