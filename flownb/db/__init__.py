"""This package holds database connections, migrations and the cipher for stored values."""
