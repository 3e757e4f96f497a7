"""Files are read as UTF-8, and written whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO


@contextmanager
def reading(path: str | os.PathLike[str]) -> Iterator[TextIO]:
    """Yield a text file, on which a byte-order mark and Windows line ends leave no trace."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            yield file
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: give a text file saved as UTF-8") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {'it is a folder' if os.path.isdir(path) else error.strerror}") from None


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a draft to write, with the same suffix. It takes the file's place if the block ends without an error."""
    with _draft(path) as (draft, target):
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)


def check_writable(path: str | os.PathLike[str], suffixes: tuple[str, ...] = ()) -> None:
    """Refuse a path ahead of the work that it is for, and leave it as it is."""
    if suffixes and Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"unknown format: {path} must end in one of {', '.join(suffixes)}")
    with _draft(path):
        pass


@contextmanager
def _draft(path: str | os.PathLike[str]) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))  # a link stays a link
    draft = target.with_name(f".foveate-{uuid.uuid4().hex}{Path(path).suffix}")
    try:
        if target.exists():
            if not target.is_file():
                raise ValueError(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'no regular file'}")
            target.open("ab").close()
        draft.touch()
        try:
            yield draft, target
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from None
