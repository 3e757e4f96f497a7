"""The command line. Each command is one module of arguments and printing, which imports its work only when run."""

import sys
from typing import Annotated, NoReturn

import foveate
from foveate.analysis.labels import cause, is_out_of_memory, one_line

NEEDS_EXTRA = "the command line needs {}: install it with pip install 'foveate[hf]'"

try:
    import typer

    from foveate.cli.bench import bench
    from foveate.cli.compare import compare
    from foveate.cli.inspect import inspect
    from foveate.cli.memory import memory
    from foveate.cli.show import show
    from foveate.cli.tune import tune
except ModuleNotFoundError as error:
    sys.exit(f"foveate: {NEEDS_EXTRA.format(error.name)}")

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command()(compare)
app.command()(tune)
app.command()(inspect)
app.command()(show)
app.command()(memory)
app.command()(bench)


@app.callback(invoke_without_command=True)
def main_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> None:
    """Efficient attention for PyTorch."""
    if version or context.invoked_subcommand is None:
        typer.echo(f"foveate {foveate.__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: list[str] | None = None) -> NoReturn:
    """Run a command. Bad input ends it with one line; Typer ends it quietly on Ctrl-C or a closed pipe."""
    try:
        sys.exit(app(arguments, prog_name="foveate", standalone_mode=False))
    except ModuleNotFoundError as error:
        if error.name not in ("transformers", "matplotlib"):
            raise
        _fail(NEEDS_EXTRA.format(error.name))
    except (ValueError, OSError) as error:
        _fail(str(error))
    except Exception as error:
        if is_out_of_memory(error):
            _fail(cause(error))
        # Usage errors are Click's in some releases of Typer and its own in others, and share no base class.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message(), status=2)


def _fail(message: str, status: int = 1) -> NoReturn:
    typer.echo(f"foveate: {one_line(message)}", err=True)
    sys.exit(status)
