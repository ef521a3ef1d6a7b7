"""The proxy's faults are what they claim to be, or the tests that use them would prove nothing."""

import socket
from contextlib import ExitStack

import pytest

from tests.support.processes import HOST, wait_until
from tests.support.proxy import BlackHole, Proxy

START_UP = b"\0\0\0\x08\0\x03\0\0"
QUERY = b"Q\0\0\0\x0bCOMMIT\0"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(stack):
    return stack.enter_context(socket.create_server((HOST, 0)))


@pytest.fixture
def proxy(stack, server):
    return stack.enter_context(Proxy(url_of(server)))


@pytest.fixture
def connect(stack, server, proxy):
    def connect(server=server):
        client = stack.enter_context(socket.create_connection(proxy.server_address, 10))
        database = stack.enter_context(server.accept()[0])
        assert passes(client, database, START_UP)
        return client, database

    return connect


def url_of(server):
    return f"postgresql://{HOST}:{server.getsockname()[1]}"


def passes(sender, receiver, data=QUERY):
    sender.sendall(data)
    receiver.settimeout(10)
    return receiver.recv(100) == data


def is_silent(end):
    end.settimeout(0.05)
    try:
        end.recv(100)
    except TimeoutError:
        return True
    return False


def test_a_black_hole_swallows_data_and_the_close_but_spares_new_connections(proxy, connect):
    client, database = connect()

    proxy.black_hole()
    client.sendall(QUERY)
    database.sendall(b"reply")

    assert is_silent(client)
    assert proxy.connections == 1
    client.close()
    wait_until(lambda: proxy.connections == 0)
    assert is_silent(database)
    assert passes(*connect())


def test_a_watcher_silences_its_own_connection_only(proxy, connect):
    def lose_the_reply(moment, sql):
        if moment == "after":
            raise BlackHole

    (client, database), bystander = connect(), connect()
    with proxy.watching(lose_the_reply):
        assert passes(client, database)
        database.sendall(b"reply")
        database.close()

        assert is_silent(client)
        assert passes(*bystander)


def test_a_partition_holds_old_and_new_connections_until_it_ends(stack, server, proxy, connect):
    client, database = connect()

    with proxy.partitioned():
        client.sendall(QUERY)
        stack.enter_context(socket.create_connection(proxy.server_address)).sendall(START_UP)
        assert is_silent(database)
        server.settimeout(0.05)
        with pytest.raises(TimeoutError):
            server.accept()

    for end in (server, database):
        end.settimeout(10)
    assert database.recv(100) == QUERY
    assert stack.enter_context(server.accept()[0]).recv(100) == START_UP


def test_a_redirect_moves_new_connections_only(stack, proxy, connect):
    old = connect()
    successor = stack.enter_context(socket.create_server((HOST, 0)))

    proxy.redirect(url_of(successor))

    assert passes(*connect(successor))
    assert passes(*old)


def test_leaving_closes_silenced_connections(server):
    with Proxy(url_of(server)) as proxy:
        client = socket.create_connection(proxy.server_address, 10)
        database, _ = server.accept()
        assert passes(client, database, START_UP)
        proxy.black_hole()

    with client, database:
        assert client.recv(1) == database.recv(1) == b""
