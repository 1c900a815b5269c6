"""Decoding of user-supplied text files."""

import pytest

from enformer_mm.errors import UserError
from enformer_mm.files import text
from enformer_mm.files.text import read_json, read_lines, read_text


@pytest.fixture
def path(tmp_path):
    return tmp_path / "classes.txt"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_readers_decode_unicode_without_warning(path, encoding, caplog):
    path.write_bytes('["Adénome", "息肉"]'.encode(encoding))
    assert read_lines(path) == ['["Adénome", "息肉"]']
    assert read_json(path) == ["Adénome", "息肉"]
    assert not caplog.messages


def test_read_lines_decodes_windows_1252(path):
    path.write_bytes("Adénome\r\nGröße\r\n".encode("cp1252"))
    assert read_lines(path) == ["Adénome", "Größe"]


def test_read_text_warns_once_of_guessed_encoding(path, caplog):
    path.write_bytes("息肉\n".encode("gbk"))
    assert read_text(path) == read_text(path)
    (message,) = caplog.messages
    assert "decoded as windows-1252" in message


def test_read_json_rejects_legacy_encoding(path):
    path.write_bytes('["息肉"]'.encode("gbk"))
    with pytest.raises(UserError, match="Save it as UTF-8"):
        read_json(path)


def test_read_text_escapes_invalid_bytes_with_escape_fallback(path):
    path.write_bytes(b"M\xfcller.png")
    assert read_text(path, "escape") == "M\udcfcller.png"


def test_read_text_rejects_oversized_file(path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 4)
    path.write_text("polyp")
    with pytest.raises(UserError, match="larger than the limit"):
        read_text(path)
