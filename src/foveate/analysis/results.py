"""What a comparison finds, and how each figure is shown."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from foveate.analysis.labels import machine, one_line


@dataclass(frozen=True)
class Row:
    """One method's figures. Those that do not apply are None; all are when the method failed with `error`."""

    method: str
    seconds: float | None = None  # of one pass through the model, without its head
    attention_seconds: float | None = None  # of the attention calls within that pass
    attention_speedup: float | None = None  # the model's own attention_seconds over these
    peak_bytes: int | None = None  # that the pass holds beyond the weights
    density: float | None = None  # the share of dense attention's pairs that were computed
    loss: float | None = None  # nats for each predicted token
    kl: float | None = None  # mean KL(own ‖ method) of the predictions, in nats
    recall: float | None = None  # next-token accuracy on passages repeated from far back
    hidden_error: float | None = None  # relative error of the last hidden states
    decoding_speed: float | None = None  # tokens a second, at the end of the input
    cache_bytes: int | None = None  # of the cache that holds the input
    error: str | None = None


class Column(NamedTuple):
    field: str
    heading: str
    show: Callable[[float], str]

    def cell(self, row: Row) -> str:
        value = getattr(row, self.field)
        return "failed" if row.error else "-" if value is None else self.show(value)


def _mebibytes(size: float) -> str:
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 1}f}"


COLUMNS = (
    Column("seconds", "seconds", lambda seconds: f"{seconds:.{1 if seconds >= 10 else 2 if seconds >= 1 else 3}f}"),
    Column("attention_speedup", "attention\nspeed-up", "{:.1f}×".format),
    Column("peak_bytes", "peak\nMiB", _mebibytes),
    Column("density", "density", "{:.3f}".format),
    Column("loss", "loss", "{:.3f}".format),
    Column("kl", "kl", "{:.3f}".format),
    Column("recall", "recall", "{:.2f}".format),
    Column("hidden_error", "hidden\nerror", "{:.3f}".format),
    Column("decoding_speed", "decode\ntokens/s", lambda speed: f"{speed:,.{0 if speed >= 100 else 1}f}"),
    Column("cache_bytes", "cache\nMiB", _mebibytes),
)


@dataclass(frozen=True)
class Comparison:
    """`dataclasses.asdict` of this is what `foveate compare --json` prints."""

    model: str
    causal: bool
    text: str
    tokens: int
    dtype: str
    environment: dict[str, Any]
    results: list[Row]  # the model's own attention, then the methods in order

    def title(self) -> str:
        subject = one_line(f"{self.model} on {self.tokens:,} tokens of {self.text}")
        return f"{subject}\n{self.dtype}, {machine(self.environment)}"

    def columns(self) -> list[Column]:
        """The figures that apply to this model. Recall tells more than the hidden error, so it takes its place."""
        own = self.results[0]
        columns = [column for column in COLUMNS if getattr(own, column.field) is not None]
        return [column for column in columns if column.field != "hidden_error" or own.recall is None]
