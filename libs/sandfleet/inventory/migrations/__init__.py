"""Alembic's scripts. One release's search must be able to read the next release's schema."""
