"""Starts child processes that listen on loopback and never outlive the test run."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

HOST = "127.0.0.1"

# Below the ephemeral range, so no outgoing connection takes the port of a server that is down.
_PORTS = range(15000, 32000)
_ports_given_out = set()

# Linux sends the parent-death signal when the spawning *thread* ends, so all servers are spawned
# from one thread that lives as long as the process.
_spawner = ThreadPoolExecutor(max_workers=1, thread_name_prefix="spawner")


def free_port():
    """Return a port that is free now, and that this process has not handed out before."""
    while True:
        port = secrets.choice(_PORTS)
        if port in _ports_given_out:
            continue
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            _ports_given_out.add(port)
            return port


def wait_until(predicate, timeout=30):
    """Return the predicate's first true result, or raise TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        if time.monotonic() > deadline:
            name = getattr(predicate, "__qualname__", predicate)
            raise TimeoutError(f"{name} was still false after {timeout} s")
        time.sleep(0.02)
    return result


def find_program(name):
    """Return a program's path, looking on PATH and then where Debian keeps server programs."""
    postgresql = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    places = [*os.get_exec_path(), "/usr/sbin", *map(str, postgresql)]
    return shutil.which(name, path=os.pathsep.join(places))


def send_signal(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def children_of(pid):
    """Return the ids of a process's live children."""
    listing = subprocess.run(
        ["ps", "-A", "-o", "pid=,ppid=,stat="], capture_output=True, text=True, check=True
    )
    rows = (line.split() for line in listing.stdout.splitlines())
    return [int(child) for child, parent, state in rows if int(parent) == pid and state[0] != "Z"]


def _is_reachable_by_all_users(directory):
    path = Path(directory).resolve()
    return all(
        part.stat().st_mode & stat.S_IXOTH for part in (path, *path.parents) if part.exists()
    )


class Server:
    """Runs a program with a port and a scratch directory, as a context manager.

    Subclasses supply `command` and `ready`. The scratch directory is removed at the end. It is made
    inside `directory` if the server's user can reach that, and otherwise among the system's
    temporary files.
    """

    programs = ()
    refuses_root = False
    stop_signal = signal.SIGTERM
    parent_death_signal = signal.SIGKILL

    def __init__(self, directory=None):
        self.port = free_port()
        self.env = {}
        self.process = None
        self._account = {}
        if self.refuses_root and os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self._account = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            if directory and not _is_reachable_by_all_users(directory):
                directory = None
        if directory:
            Path(directory).mkdir(parents=True, exist_ok=True)
        prefix = f"flask-idem-{type(self).__name__.lower()}-"
        self.directory = Path(tempfile.mkdtemp(prefix=prefix, dir=directory)).resolve()
        self.log_file = self.directory / "server.log"
        self.log_file.touch()
        if self._account:
            for path in (self.directory, self.log_file):
                shutil.chown(path, self._account["user"], self._account["group"])

    @classmethod
    def installed(cls):
        return all(map(find_program, cls.programs))

    def command(self):
        raise NotImplementedError

    def ready(self):
        raise NotImplementedError

    def prepare(self):
        """Create whatever the program needs on disk. This is called before every start."""

    @property
    def working_directory(self):
        return self.directory

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    def start(self, timeout=120):
        """Start, or start again on the same port and data, and wait until it serves."""
        if not self.running:
            self.prepare()
            self.process = _spawner.submit(self._spawn, self.command()).result()
        wait_until(lambda: not self.running or self.ready(), timeout)
        if not self.running:
            raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()[-4000:]}")
        return self

    def stop(self):
        if self.running:
            self.process.send_signal(self.stop_signal)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(20)
        self.crash()

    def crash(self):
        """Kill the server and its children at once, with no chance to tidy up."""
        if not self.running:
            return
        self.process.send_signal(signal.SIGSTOP)  # or it could fork a child that we miss
        for pid in children_of(self.process.pid):
            send_signal(pid, signal.SIGKILL)
        wait_until(lambda: not children_of(self.process.pid))
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def log(self):
        return self.log_file.read_text(errors="replace")

    def run(self, program, *arguments):
        """Run one of the server's tools to its end, as the server's user."""
        if self._spawn([find_program(program), *arguments]).wait():
            raise RuntimeError(f"{program} failed:\n{self.log()[-4000:]}")

    def _spawn(self, command):
        if setpriv := find_program("setpriv"):
            command = [setpriv, "--pdeathsig", self.parent_death_signal.name, *command]
        with self.log_file.open("ab") as log:
            return subprocess.Popen(
                [str(word) for word in command],
                cwd=self.working_directory,
                env=os.environ | {name: str(value) for name, value in self.env.items()},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._account,
            )

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory, ignore_errors=True)
