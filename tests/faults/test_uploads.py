"""A large upload is fingerprinted without being held in memory."""

import hashlib
import re
from pathlib import Path

import pytest

from tests.faults.ledger import Payment, on

pytestmark = [
    on("sqlite"),
    pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="/proc is not mounted"),
]

MEGABYTE = bytes(range(250)) * 4000
ENVELOPES = {
    "raw": ("application/octet-stream", b"", b""),
    "multipart": (
        "multipart/form-data; boundary=edge",
        b'--edge\r\nContent-Disposition: form-data; name="file"; filename="big"\r\n\r\n',
        b"\r\n--edge--\r\n",
    ),
}


class Body:
    """Sent piece by piece, under a Content-Length."""

    def __init__(self, pieces):
        self.pieces = pieces

    def __iter__(self):
        return iter(self.pieces)

    def __len__(self):
        return sum(map(len, self.pieces))


def peak_bytes(pid):
    return int(re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


@pytest.mark.parametrize("envelope", ENVELOPES)
def test_200_mb_upload_adds_under_20_mb_and_reaches_the_view(ledger, envelope):
    content_type, head, tail = ENVELOPES[envelope]

    def assert_view_reads(content):
        body = Body([head, *content, tail])
        answer = Payment(ledger, server, "upload").send({"Content-Type": content_type}, data=body)
        digest = hashlib.sha256()
        for piece in content:
            digest.update(piece)
        assert answer.json() == {"sha256": digest.hexdigest()}

    with ledger.server(workers=1) as server:
        (worker,) = server.worker_pids()
        assert_view_reads([b"warm-up"])
        before = peak_bytes(worker)

        assert_view_reads([MEGABYTE] * 200)

        assert peak_bytes(worker) - before < 20 * len(MEGABYTE)
