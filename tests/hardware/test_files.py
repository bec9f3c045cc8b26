import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mlsys_kit.hardware.files import shipped, write_atomically

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX links, modes and pipes")


def test_the_shipped_folders_are_found():
    assert (shipped("data") / "papers.csv").is_file() and (shipped("notebooks") / "source").is_dir()


@posix
def test_a_reader_never_sees_half_a_file(tmp_path):
    path, contents = tmp_path / ("x" * 250), [bytes([byte]) * 200_000 for byte in range(4)]
    write_atomically(path, contents[0])
    with ThreadPoolExecutor(4) as pool:
        writes = [pool.submit(write_atomically, path, content) for content in contents * 20]
        while not writes[-1].done():
            assert path.read_bytes() in contents
    assert not any(write.exception() for write in writes) and list(tmp_path.iterdir()) == [path]


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    write_atomically(path := tmp_path / "file", b"old")
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_atomically(path, b"new")
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["absent/file", "file/file", "."])
def test_an_error_names_the_users_path(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(OSError) as raised:
        write_atomically(tmp_path / name, b"")
    assert raised.value.filename == str(tmp_path / name)


@posix
def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    write_atomically(link, b"new")
    assert link.is_symlink() and private.read_bytes() == b"new"
    assert stat.S_IMODE(private.stat().st_mode) == 0o600


@posix
def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_atomically(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()
