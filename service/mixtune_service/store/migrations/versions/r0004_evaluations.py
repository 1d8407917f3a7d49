"""Jobs that score models instead of training one."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("jobs", Column("kind", Text, nullable=False, server_default="training"))
