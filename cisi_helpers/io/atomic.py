"""Write results whole or not at all, and never over an input or a user's work.

Commands write through :func:`result_file` and :func:`result_folder`. These note a checksum of all
that they write, and replace a file only if it still has the checksum that they noted.
"""

import errno
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cisi_helpers.errors import InputError, listing

PathLike = str | Path
Inputs = Iterable[PathLike | None]

CHECKSUMS = ".cisi-checksums"
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}
_FILE_SUFFIXES = {".h5ad", ".csv", ".tsv", ".gz", ".parquet", ".xlsx", ".html", ".geojson", ".tiff"}
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


def companion(result: Path, ending: str) -> Path:
    """A path beside a result, with ``ending`` in place of its suffix."""
    return result.with_name(Path(result.name.removesuffix(".gz")).stem + ending)


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_path(output: Path, inputs: Inputs, folder: bool = False) -> None:
    """Refuse an output that is an input or holds one, and a file or folder in the other's place."""
    if not output.exists():
        if folder and output.suffix.lower() in _FILE_SUFFIXES:
            raise InputError(
                f"{output} is the name of a file, but this result is a folder with several files. "
                f"Name a folder, such as {companion(output, '')}."
            )
        return
    if output.is_dir() != folder:
        found, wanted = ("file", "folder") if folder else ("folder", "file")
        raise InputError(f"{output} is a {found}. Name a {wanted} to write.")
    for source in inputs:
        if source is not None and Path(source).exists():
            resolved = Path(source).resolve()
            if any(output.samefile(place) for place in (resolved, *resolved.parents)):
                raise InputError(f"Writing {output} would replace the input {source}.")


def _record_of(result: Path) -> Path:
    """A folder's checksums lie inside it, and a file's beside it."""
    return result / CHECKSUMS if result.is_dir() else result.with_name(f".{result.name}{CHECKSUMS}")


def _files_of(result: Path) -> dict[str, Path]:
    if not result.is_dir():
        return {result.name: result} if result.exists() else {}
    return {
        entry.relative_to(result).as_posix(): entry
        for entry in sorted(result.rglob("*"))
        if (entry.is_symlink() or entry.is_file())
        and entry.name not in {CHECKSUMS, *_DESKTOP_LITTER}
    }


def _note_checksums(result: Path) -> None:
    sums = {name: checksum(file) for name, file in _files_of(result).items()}
    _record_of(result).write_text(json.dumps(sums, indent=0), encoding="utf-8")


def check_result(path: PathLike, inputs: Inputs = (), folder: bool = False) -> None:
    """Refuse a file, or a ``folder``, unless it is new or is our own unchanged result."""
    path = Path(path)
    check_path(path, inputs, folder)
    try:
        noted = dict(json.loads(_record_of(path).read_bytes()))
    except (OSError, ValueError, TypeError):
        noted = {}
    if theirs := [
        name
        for name, file in _files_of(path).items()
        if not (name in noted and file.is_file() and checksum(file) == noted[name])
    ]:
        edited = [name for name in theirs if name in noted]
        culprit = f"In {path}, {listing(edited or theirs)}" if folder else path
        fault = "has been edited" if edited else "is not on record as our result"
        raise InputError(
            f"{culprit} {fault}, so it will not be replaced. Move it, or write elsewhere."
        )


@contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    """Yield a scratch path, and say so if its disk fills up, whichever library is writing."""
    # Beside the result, as a rename is atomic only within one file system. Not from mkdtemp,
    # whose owner-only permissions would follow the result on Windows.
    scratch = path.parent / f".cisi-{secrets.token_hex(4)}"
    try:
        scratch.mkdir(parents=True)
        yield scratch / path.name
    except (OSError, RuntimeError) as error:  # HDF5 and Arrow give the reason only in words
        if reason := next((words for words in _NO_ROOM if words in str(error)), None):
            raise OSError(
                f"There is no room to write {path} ({reason}). Free some space on that disk, or "
                "write to another. Earlier results are unchanged."
            ) from error
        raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def atomic_file(path: PathLike, inputs: Inputs = ()) -> Iterator[Path]:
    """Yield a draft path with the same name, which becomes ``path`` if the block succeeds."""
    path = Path(path)
    check_path(path, inputs)
    with _draft_of(path) as draft:
        yield draft
        draft.replace(path)


@contextmanager
def result_file(path: PathLike, inputs: Inputs = ()) -> Iterator[Path]:
    """As :func:`atomic_file`, but only our own unchanged result is replaced.

    Enter the block before slow work, to refuse early.
    """
    path = Path(path)
    check_result(path, inputs)
    with _draft_of(path) as draft:
        yield draft
        _note_checksums(draft)
        check_result(path)  # again, as the work may have taken hours
        draft.replace(path)
        _record_of(draft).replace(_record_of(path))


@contextmanager
def result_folder(path: PathLike, inputs: Inputs = ()) -> Iterator[Path]:
    """As :func:`result_file`, for a folder. The draft starts empty, and replaces it whole."""
    check_result(path, inputs, folder=True)
    path = Path(path).resolve()
    with _draft_of(path) as draft:
        draft.mkdir()
        yield draft
        _note_checksums(draft)
        check_result(path, folder=True)
        previous = draft.with_name(f"previous-{draft.name}")
        try:
            if path.exists():
                path.rename(previous)
            draft.rename(path)
        finally:
            if previous.exists() and not path.exists():
                previous.rename(path)


@contextmanager
def added_to(folder: Path) -> Iterator[Path]:
    """Yield an empty draft, whose contents then join a :func:`result_folder` that lacks them."""
    with _draft_of(folder.resolve()) as draft:
        draft.mkdir()
        yield draft
        if taken := [entry.name for entry in draft.iterdir() if (folder / entry.name).exists()]:
            raise InputError(f"{folder} already holds {listing(taken)}.")
        sums = json.loads(_record_of(folder).read_bytes())
        sums |= {name: checksum(file) for name, file in _files_of(draft).items()}
        _record_of(draft).write_text(json.dumps(sums, indent=0), encoding="utf-8")
        _record_of(draft).replace(_record_of(folder))  # first, so that no file is ever off record
        for entry in list(draft.iterdir()):
            entry.rename(folder / entry.name)


def discard(path: Path) -> None:
    """Remove a file or folder if it is our own unchanged result, and otherwise leave it."""
    if not _record_of(path).exists():
        return
    with suppress(InputError):
        check_result(path, folder=path.is_dir())
        _record_of(path).unlink()
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
