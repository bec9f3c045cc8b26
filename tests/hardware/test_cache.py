import pytest

from mlsys_kit.hardware import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MLSYS_KIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_belongs_to_its_package_and_key(folder):
    cache.write("schedule", "../key/é", b"content")
    cache.write("schedule", "empty", b"")
    assert (cache.read("schedule", "../key/é"), cache.read("schedule", "empty")) == (b"content", b"")
    assert cache.read("schedule", "other") is cache.read("binopt", "empty") is None
    assert len(list(folder.glob("schedule/*"))) == 2


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: b.replace(b"cont", b"Cont")]
)
def test_a_damaged_entry_is_absent_until_it_is_rebuilt(folder, damage):
    cache.write("schedule", "key", b"content")
    (entry,) = folder.glob("*/*")
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("schedule", "key") is None
    cache.write("schedule", "key", b"content")
    assert cache.read("schedule", "key") == b"content"


def test_a_folder_that_cannot_be_written_costs_only_a_rebuild(folder):
    folder.touch()
    cache.write("schedule", "key", b"content")
    assert cache.read("schedule", "key") is None


@pytest.mark.parametrize("edited", ["hardware/llvm.py", "toy/deep/generate.py"])
def test_editing_a_generator_retires_its_entries(tmp_path, monkeypatch, edited):
    (source := tmp_path / edited).parent.mkdir(parents=True)
    source.write_text("a = 1")
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "hardware" / "cache.py"))
    monkeypatch.setattr(cache, "_source_digest", cache._source_digest.__wrapped__)  # as in a new process
    cache.write("toy", "key", b"content")
    assert cache.read("toy", "key") == b"content"
    source.write_text("a = 2")
    assert cache.read("toy", "key") is None
