"""The options that several commands take. `analysis.setup.Setup` makes a model and its input of them."""

from pathlib import Path
from typing import Annotated

from typer import Option

Model = Annotated[str, Option(metavar="NAME", help="A causal model or an encoder: a hub name or a folder.")]
Text = Annotated[Path | None, Option(metavar="FILE", help="A UTF-8 text. By default, Python's reference manual.")]
Tokens = Annotated[
    int | None, Option(metavar="N", help="The input's length. By default 8192, if the model and the text allow.")
]
Device = Annotated[str | None, Option(metavar="NAME", help="cpu, cuda or cuda:N. By default, a GPU if there is one.")]
Dtype = Annotated[
    str | None,
    Option(metavar="NAME", help="float32, bfloat16 or float16. By default float32, or on a GPU the checkpoint's."),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the table.")]
