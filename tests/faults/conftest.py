from tests.db.server import postgres, postgres_server  # noqa: F401
