"""The fleet's objects in SQLite or PostgreSQL. Import `store` late: it brings in SQLAlchemy."""
