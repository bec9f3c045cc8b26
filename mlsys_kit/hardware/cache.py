"""Bytes that were slow to make, kept on disk and shared between processes."""

import contextlib
import functools
import hashlib
import os
from pathlib import Path

import platformdirs

from mlsys_kit.hardware.files import write_atomically

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("MLSYS_KIT_CACHE") or platformdirs.user_cache_dir("mlsys_kit"))


def read(package: str, key: str) -> bytes | None:
    """What `write` stored, or None if it is absent or damaged."""
    try:
        entry = _path(package, key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if hashlib.sha256(content).digest() == digest else None


def write(package: str, key: str, content: bytes) -> None:
    """`key` names everything that `content` depends on, except the source of `package` and of hardware."""
    path = _path(package, key)
    with contextlib.suppress(OSError):  # a full or read-only disk costs only a rebuild
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(content).digest() + content)


def _path(package: str, key: str) -> Path:
    return folder() / package / hashlib.sha256(_source_digest(package) + key.encode()).hexdigest()


@functools.cache
def _source_digest(package: str) -> bytes:
    """Students edit the generators, so a version number would not tell us that the code changed."""
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *(here.parent / package).rglob("*.py")])
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).digest()
