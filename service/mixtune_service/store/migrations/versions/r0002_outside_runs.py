"""Jobs that stand for runs which were started elsewhere."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("jobs", Column("output", Text))
    op.add_column("jobs", Column("heard_at", Double))
