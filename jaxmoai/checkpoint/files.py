"""Local paths, durable writes and digests."""

import hashlib
import os
import re
from pathlib import Path

from jaxmoai.atomic import replacing
from jaxmoai.errors import JaxMoaiError


def local_path(path: str | os.PathLike[str]) -> Path:
    """The absolute form of `path`. Locks and atomic renames need a file system, so a URL is refused."""
    text = os.fspath(path)
    # `Path("gs://b")` has already lost one of its slashes.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:/", text):
        raise JaxMoaiError(
            f"{text} is a URL, and runs and checkpoints need a file system with locks and atomic renames. "
            "Give a folder that every node mounts, and copy finished checkpoints from there."
        )
    if not text:
        raise JaxMoaiError("The path of the folder is empty. Give a folder, such as runs/first.")
    return Path(text).expanduser().resolve()


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    """After a crash or on a full disk, `path` holds either what it held before or all of `text`."""
    with replacing(path) as file:
        file.write(text.encode())
    sync(path.parent)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
