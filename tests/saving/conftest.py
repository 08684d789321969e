import pytest

from gradpipe.saving import chains


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chains, "CHUNK_BYTES", 2048)
