import pytest

sqlite_only = pytest.mark.databases("sqlite")
on_each_database = pytest.mark.databases("sqlite", "postgresql", "mariadb")
