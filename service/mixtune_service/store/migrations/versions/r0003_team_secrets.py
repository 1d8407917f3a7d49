"""Plain names for two columns."""

from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.alter_column("jobs", "wish", new_column_name="desired_state")
    op.alter_column("jobs", "losses", new_column_name="crashes")
