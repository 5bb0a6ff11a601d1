"""Write results whole or not at all, and never over an input."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path

from cisi_helpers.errors import InputError, listing

PathLike = str | Path
_DESKTOP_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def refuse_overwrite(output: PathLike, inputs: Iterable[PathLike | None]) -> None:
    """Refuse an output that is an input, or a folder that holds one."""
    output = Path(output)
    if not output.exists():
        return
    for source in inputs:
        if source is not None and Path(source).exists():
            resolved = Path(source).resolve()
            if any(output.samefile(place) for place in (resolved, *resolved.parents)):
                raise InputError(f"Writing {output} would replace the input {source}.")


def companion(result: Path, ending: str) -> Path:
    """A path beside a result, with ``ending`` in place of its suffix."""
    return result.with_name(Path(result.name.removesuffix(".gz")).stem + ending)


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    # A rename is atomic only within one file system.
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".cisi-", dir=path.parent) as scratch:
        yield Path(scratch)


@contextmanager
def atomic_file(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> Iterator[Path]:
    """Yield a draft path with the same name, which becomes ``path`` if the block succeeds."""
    path = Path(path)
    refuse_overwrite(path, inputs)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file to write.")
    with _scratch_beside(path) as scratch:
        yield scratch / path.name
        (scratch / path.name).replace(path)


@contextmanager
def atomic_folder(
    path: PathLike, ours: Iterable[str], inputs: Iterable[PathLike | None] = ()
) -> Iterator[Path]:
    """Yield an empty draft folder, which becomes ``path`` if the block succeeds.

    An existing folder is replaced only if every entry matches a glob in ``ours``, so that a
    user's own files are never deleted. Enter the block before slow work, to refuse early.
    """
    path, ours = Path(path).resolve(), (*ours, *_DESKTOP_LITTER)
    refuse_overwrite(path, inputs)
    _refuse_foreign_entries(path, ours)
    with _scratch_beside(path) as scratch:
        draft, previous = scratch / "draft", scratch / "previous"
        draft.mkdir()
        yield draft
        _refuse_foreign_entries(path, ours)
        try:
            if path.exists():
                path.rename(previous)
            draft.rename(path)
        finally:
            if previous.exists() and not path.exists():
                shutil.move(previous, path)


def _refuse_foreign_entries(path: Path, ours: tuple[str, ...]) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder to write.")
    names = sorted(entry.name for entry in path.iterdir())
    foreign = [name for name in names if not any(fnmatch(name, glob) for glob in ours)]
    if foreign:
        raise InputError(
            f"{path} holds files that this command does not write: {listing(foreign)}. "
            "Move them, or name a new folder."
        )
