import pytest

from gradpipe.saving.format import chunks


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2048)
