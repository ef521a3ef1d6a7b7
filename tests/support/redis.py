"""Runs a throw-away Redis server."""

import pytest

from tests.support.processes import HOST, Server, find_program


class Redis(Server):
    programs = ("redis-server",)

    @property
    def url(self):
        return f"redis://{HOST}:{self.port}"

    def command(self):
        return [find_program("redis-server"), "--bind", HOST, "--port", self.port, "--save", ""]

    def ready(self):
        return "Ready to accept connections" in self.log()

    def client(self):
        import redis

        return redis.Redis.from_url(self.url)


@pytest.fixture(scope="module")
def redis_server():
    if not Redis.installed():
        pytest.skip("Redis is not installed")
    with Redis() as server:
        yield server
