"""Origins as a test sees them: directly, never through Forebay."""

import os
import time
from abc import ABC, abstractmethod
from pathlib import Path

from stores import Store
from testbed import HEAD_ADDRESS, USER_ID, user_directory


class Origin(ABC):
    url: str
    place: Path
    """Where `forebay run` shows it."""
    environment: dict[str, str]

    @abstractmethod
    def put(self, name: str, content: bytes) -> None:
        """Makes or replaces a file, in one step."""

    @abstractmethod
    def get(self, name: str) -> bytes: ...

    @abstractmethod
    def delete(self, name: str) -> None: ...

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Every file, by its path."""

    @abstractmethod
    def settle(self) -> None:
        """Waits until what was put is old enough for its version to be trusted."""

    def fill(self, files: dict[str, bytes]) -> dict[str, bytes]:
        for name, content in files.items():
            self.put(name, content)
        return files

    def files(self) -> dict[str, bytes]:
        return {name: self.get(name) for name in self.sizes()}

    def find(self, name: str) -> bytes | None:
        try:
            return self.get(name)
        except FileNotFoundError:
            return None


class Directory(Origin):
    def __init__(self, path: Path) -> None:
        self.path = self.place = user_directory(path)
        self.url, self.environment, self._changed = str(path), {}, 0.0

    def put(self, name: str, content: bytes) -> None:
        for parent in reversed(Path(name).parents):
            if not (self.path / parent).exists():
                user_directory(self.path / parent)
        draft = self.path.with_suffix(".draft")
        draft.write_bytes(content)
        os.chown(draft, USER_ID, USER_ID)
        draft.rename(self.path / name)
        self._changed = time.time()

    def get(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def delete(self, name: str) -> None:
        (self.path / name).unlink()

    def sizes(self) -> dict[str, int]:
        return {str(path.relative_to(self.path)): path.stat().st_size for path in files_under(self.path)}

    def settle(self) -> None:
        # MooseFS keeps whole seconds.
        time.sleep(max(0, int(self._changed) + 2.05 - time.time()))


class Bucket(Origin):
    def __init__(self, store: Store, prefix: str, place: Path) -> None:
        self.store, self.prefix, self.place, self.url = store, f"{prefix}/", place, store.url(prefix)
        self.environment = store.environment(f"{HEAD_ADDRESS}:{store.port}")

    def put(self, name: str, content: bytes) -> None:
        self.store.put(self.prefix + name, content)

    def get(self, name: str) -> bytes:
        return self.store.get(self.prefix + name)

    def delete(self, name: str) -> None:
        self.store.delete(self.prefix + name)

    def sizes(self) -> dict[str, int]:
        return {key.removeprefix(self.prefix): size for key, size in self.store.sizes(self.prefix) if key[-1] != "/"}

    def settle(self) -> None:
        """An object's version can be trusted at once."""


def files_under(directory: Path) -> list[Path]:
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return sorted(path for path in paths if path.is_file() and not path.is_symlink())


def read_tree(directory: Path) -> dict[str, bytes]:
    return {str(path.relative_to(directory)): path.read_bytes() for path in files_under(directory)}
