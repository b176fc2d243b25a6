"""`manifest.json`: where each leaf lies in a checkpoint's arrays, and a digest of each of its files."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from jaxmoai.checkpoint.files import write_atomically
from jaxmoai.errors import JaxMoaiError
from jaxmoai.lowering.storage import Storage

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class DamagedCheckpoint(JaxMoaiError):
    """A checkpoint's files are not as they were written."""

    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {cause}. Restore an earlier one.")
        self.cause = cause


@dataclass(frozen=True)
class Leaf:
    """A leaf is `array[row]`, or all of `array`, cut to `shape`."""

    array: str
    row: int | None
    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class File:
    size: int
    sha256: str


@dataclass(frozen=True)
class Manifest:
    leaves: dict[str, Leaf]
    files: dict[str, File]

    def write(self, folder: Path) -> None:
        body = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_atomically(folder / MANIFEST, json.dumps({**body, "sha256": _digest(body)}, separators=(",", ":")))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            body = json.loads((folder / MANIFEST).read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedCheckpoint(folder, f"it has no {MANIFEST}") from None
        except ValueError:
            body = None
        if not isinstance(body, dict):
            raise DamagedCheckpoint(folder, f"{MANIFEST} is cut short or garbled")
        version, digest = body.get("format_version"), body.pop("sha256", None)
        # A later format may digest otherwise, so a mismatch proves nothing. A match with a known number does.
        was_known = any(digest == _digest(body | {"format_version": n}) for n in range(1, FORMAT_VERSION + 1))
        if isinstance(version, int) and version > FORMAT_VERSION and not was_known:
            raise JaxMoaiError(
                f"The checkpoint {folder} has format version {version}, and this jaxmoai reads up to "
                f"{FORMAT_VERSION}. Upgrade jaxmoai."
            )
        if digest != _digest(body):
            raise DamagedCheckpoint(folder, f"{MANIFEST} does not match its digest")
        return cls(
            {path: Leaf(**leaf) for path, leaf in body["leaves"].items()},
            {name: File(**file) for name, file in body["files"].items()},
        )


def stored_names(storage: Storage) -> dict[str, str]:
    """Each array's name on disk. The state's own names come from the user's tree, and may hold any character."""
    return {name: f"array{number}" for number, name in enumerate(sorted(storage.arrays))}


def leaves_of(storage: Storage) -> dict[str, Leaf]:
    names = stored_names(storage)
    return {
        path: Leaf(names[place.array], place.row, list(place.shape), str(storage.arrays[place.array].dtype))
        for path, place in storage.places.items()
    }


def first_difference(saved: dict[str, Leaf], wanted: dict[str, Leaf]) -> str | None:
    """How two sets of leaves differ, other than in where they lie. Parameters are named before optimizer state."""
    for path in sorted(saved.keys() | wanted.keys(), key=lambda path: (not path.startswith("params"), path)):
        old, new = saved.get(path), wanted.get(path)
        if old is None:
            return f"it has no {path}"
        if new is None:
            return f"it has {path}, which this job lacks"
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            return f"its {path} is {old.dtype}{old.shape}, and this job's is {new.dtype}{new.shape}"
    return None


def _digest(body: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(body, sort_keys=True).encode()).hexdigest()
