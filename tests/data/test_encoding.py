"""Decoding users' text files."""

import charset_normalizer
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from runner.common.encoding import decode_text
from runner.data.text import from_file
from runner.errors import RequestError, TrialWarning


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")))
@example("# coding: latin-1\né")
@example("\x07😀")
@example("+/v8 a")
def test_unicode_is_decoded_exactly(text):
    assert decode_text(text.encode()) == text
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"):
        assert decode_text(f"\ufeff{text}".encode(encoding)) == text


@pytest.mark.parametrize("text", ["é", "path,label\na.png,chèvre\n", "5 € für Öl", "ñüüç€ü\n\nüç ,Å,ßÅÅ ü"])
def test_short_windows_files_are_decoded_with_a_warning(text):
    with pytest.warns(TrialWarning, match="labels.csv is not UTF-8, so it was read as Windows-1252"):
        assert decode_text(text.encode("cp1252"), "labels.csv") == text


def test_the_end_of_a_large_file_counts():
    text = "plain text\n" * 1_000_000 + "é"
    assert decode_text(text.encode()) == text
    with pytest.warns(TrialWarning):
        assert decode_text(text.encode("cp1252")) == text


@pytest.mark.parametrize(
    "content", [b"\x81\x8d", b"\xef\xbb\xbf\xe9", b"\x89PNG\r\n\x1a\n\0\0", "cut off".encode("utf-16")[:-1]]
)
def test_other_bytes_are_refused(content):
    with pytest.raises(RequestError, match="notes is not UTF-8 text"):
        decode_text(content, "notes")


@pytest.mark.parametrize(("text", "encoding"), [("é", "cp1252"), ("# coding: latin-1\né", "utf-8")])
def test_the_librarys_own_ranking_misreads_short_files(text, encoding):
    """This is why `decode_text` picks among the matches itself."""
    assert str(charset_normalizer.from_bytes(text.encode(encoding)).best()) != text


def test_utf_16_without_its_mark_is_not_learned_in_silence(tmp_path):
    (tmp_path / "book.txt").write_text("plain words", "utf-16-le")
    with pytest.warns(TrialWarning, match="11 NUL characters"):
        from_file(str(tmp_path / "book.txt"), 0.1)
