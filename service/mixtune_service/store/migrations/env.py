"""Alembic's entry point. `Database.migrate` hands it a connection that already holds the migration lock."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
