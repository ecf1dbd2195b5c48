import sys

import pytest

from kvstore.errors import ServerError
from kvstore.settings import Address
from kvstore.wire.tokens import find_token, new_token, publish_token, withdraw_token
from support.netns import Network


def test_a_published_token_is_found_until_it_is_withdrawn():
    old, token = new_token(), new_token()
    assert old != token
    publish_token(5000, old)
    publish_token(5000, token)
    for host in ("127.0.0.1", "localhost", "::1"):
        assert find_token(Address(host, 5000)) == token
    assert find_token(Address("127.0.0.1", 5001)) is None
    withdraw_token(5000)
    withdraw_token(5000)
    assert find_token(Address("127.0.0.1", 5000)) is None


def test_only_its_user_can_read_a_token():
    publish_token(5000, "secret").parent.chmod(0o777)
    path = publish_token(5000, "secret")
    assert path.stat().st_mode & 0o777 == 0o600
    assert path.parent.stat().st_mode & 0o777 == 0o700
    assert list(path.parent.iterdir()) == [path]


def test_a_folder_that_cannot_be_made_is_an_error_with_a_remedy(tmp_path):
    (tmp_path / "state").write_text("a file in the way")
    with pytest.raises(ServerError, match="set KVSTORE_TOKEN"):
        publish_token(5000, "secret")


def test_hosts_that_share_a_home_find_their_own_token_and_only_for_themselves():
    def python(host, code):
        imports = "from kvstore.wire.tokens import *; from kvstore.settings import Address"
        return host.run([sys.executable, "-c", f"{imports}; {code}"]).stdout.split()

    with Network() as network:
        a, b = network.add_host(), network.add_host()
        python(a, "publish_token(5000, 'of-a')")
        python(b, "publish_token(5000, 'of-b')")
        hosts = ["127.0.0.1", a.ipv4, a.ipv6, b.ipv4, b.ipv6]
        find = f"print(*(find_token(Address(host, 5000)) for host in {hosts}))"
        assert python(a, find) == ["of-a", "of-a", "of-a", "None", "None"]
        assert python(b, find) == ["of-b", "None", "None", "of-b", "of-b"]
