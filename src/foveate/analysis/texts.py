"""The first tokens of a text, read and tokenised no further than they need."""

from collections.abc import Callable, Iterator
from io import StringIO
from os import PathLike
from pathlib import Path
from typing import TextIO, TypeVar

from foveate.files import reading

FIRST_READ = 2**16  # characters
SPARE_TOKENS = 64  # cutting a text may change its last few tokens

Token = TypeVar("Token")


class Text:
    """A string, or a UTF-8 file given as a path. The default is Python's reference manual, which needs no download."""

    def __init__(self, source: str | PathLike[str] | None) -> None:
        if source is None:
            from pydoc_data.topics import topics

            self.name, self._pieces = "Python's reference manual", _pieces(StringIO("\n".join(topics.values())))
        elif isinstance(source, str):
            self.name, self._pieces = "the text", _pieces(StringIO(source))
        else:
            self.name, self._pieces = str(source), _file_pieces(Path(source))
        self._read = next(self._pieces, "")
        if not self._read.strip() and len(self._read) < FIRST_READ:
            raise ValueError(f"{self.name} is empty")

    def tokens(self, encode: Callable[[str, int], list[Token]], count: int) -> list[Token]:
        """`encode(text, count)`, as if on the whole text."""
        enough = count + SPARE_TOKENS
        while len(encode(self._read, enough)) < enough and (piece := next(self._pieces, "")):
            self._read += piece
        return encode(self._read, count)


def _pieces(stream: TextIO) -> Iterator[str]:
    """Each piece doubles what has been read, so tokenising again after each one costs little."""
    length = 0
    while piece := stream.read(max(length, FIRST_READ)):
        yield piece
        length += len(piece)


def _file_pieces(path: Path) -> Iterator[str]:
    with reading(path) as file:
        for piece in _pieces(file):
            if "\0" in piece:
                raise ValueError(f"{path} is not UTF-8 text: it holds a NUL character")
            yield piece
