import pytest

from kvstore_server.launcher.console import Lines


@pytest.mark.parametrize(
    ("writes", "expected"),
    [
        pytest.param([b"Aone\n\ntwo\r\n"], b"Aone\nA\nAtwo\r\n", id="each line is labelled"),
        pytest.param([b"Aon", b"Ae\n"], b"Aone\n", id="a line in pieces is labelled once"),
        pytest.param([b"Aon", b"Bx\n", b"Ae\n"], b"Aon\nBx\nAe\n", id="sources never share a line"),
        pytest.param(
            [b"A\r1%", b"A\r2%\n"], b"\rA1%\rA2%\n", id="a bar is labelled on each redraw"
        ),
        pytest.param([b"A\r1%", b"B\r2%"], b"\rA1%\rB2%", id="bars take turns on one line"),
        pytest.param([b"A1%\r", b"Bx\n"], b"A1%\r\nBx\n", id="a line does not overwrite a bar"),
        pytest.param([b"Aon", b"B\r1%"], b"Aon\n\rB1%", id="a bar does not overwrite a line"),
        pytest.param([b"Ax\r", b"A\n"], b"Ax\r\n", id="a split CRLF is one line end"),
        pytest.param([b"A\xff\xc3", b"A\xa9\n"], b"A\xff\xc3\xa9\n", id="bytes pass unchanged"),
    ],
)
def test_labelling(writes, expected):
    """The first byte of each write is its source's label."""
    lines = Lines()
    assert b"".join(lines.format(write[:1], write[1:]) for write in writes) == expected
