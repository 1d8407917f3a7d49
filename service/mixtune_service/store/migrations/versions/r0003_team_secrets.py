"""Teams' secrets, drivers that stall, and plain names for two columns."""

from alembic import op
from sqlalchemy import Boolean, Column, Double, Text, false

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.alter_column("jobs", "wish", new_column_name="desired_state")
    op.alter_column("jobs", "losses", new_column_name="crashes")
    op.add_column("jobs", Column("stalled", Boolean, nullable=False, server_default=false()))
    op.create_table(
        "team_secrets",
        Column("team", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("encrypted", Text, nullable=False),
        Column("updated_at", Double, nullable=False),
        Column("updated_by", Text),
    )
