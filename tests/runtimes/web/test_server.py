import http.client
import socket
import ssl
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.web import server
from tumamba.runtimes.web.server import format_instructions, list_lan_addresses, serve_files


def send_request(url, path=None, method="GET"):
    parts = urlsplit(url)
    assert parts.hostname == "127.0.0.1"
    connection = (
        http.client.HTTPSConnection(parts.netloc, context=ssl._create_unverified_context())
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc)
    )
    connection.request(method, path or parts.path)
    response = connection.getresponse()
    response.body = response.read()
    connection.close()
    return response


def test_only_listed_files_are_served_and_only_with_the_token(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"model")
    (tmp_path / "private.txt").write_bytes(b"private")
    with serve_files({"index.html": b"page", "model.onnx": tmp_path / "model.onnx"}) as (url,):
        prefix = urlsplit(url).path
        assert send_request(url).body == b"page" and send_request(f"{url}model.onnx").body == b"model"
        assert send_request(url).headers["Cross-Origin-Embedder-Policy"] == "require-corp"
        assert send_request(url, prefix[:-1]).headers["Location"] == prefix
        for path in ("/", "/model.onnx", f"{prefix[:-2]}/model.onnx", "/%E8%88%8C/model.onnx", "/x/api"):
            assert send_request(url, path).status == 403
        for name in ("private.txt", "../private.txt", "%2e%2e%2fprivate.txt", str(tmp_path / "private.txt")):
            assert send_request(url, prefix + name).status == 404
        assert send_request(url, method="POST").status == 405
    with serve_files({}) as urls:
        assert urlsplit(urls[0]).path != prefix


def test_port_in_use():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(TumambaError, match="Cannot listen"),
        serve_files({}, listener.getsockname()[1]),
    ):
        pass


def test_lan_uses_https_and_prints_a_qr_code(monkeypatch):
    monkeypatch.setattr(server, "list_lan_addresses", lambda: ["127.0.0.1"])
    with serve_files({"index.html": b"page"}, lan=True) as urls:
        assert urls[0].startswith("https://") and send_request(urls[0]).body == b"page"
    text = format_instructions(urls)
    assert urls[0] in text and text.count("\n") > 30


def test_lan_addresses_are_private_and_ordered(monkeypatch):
    def set_addresses(*addresses):
        adapter = SimpleNamespace(ips=[SimpleNamespace(ip=text, is_IPv4=True) for text in addresses])
        monkeypatch.setattr("ifaddr.get_adapters", lambda: [adapter])

    set_addresses("127.0.0.1", "172.17.0.1", "1.2.3.4", "10.0.0.5", "169.254.3.4", "192.168.1.9")
    assert list_lan_addresses() == ["192.168.1.9", "10.0.0.5", "172.17.0.1"]
    set_addresses("127.0.0.1", "1.2.3.4")
    with pytest.raises(TumambaError, match="private IPv4"):
        list_lan_addresses()
