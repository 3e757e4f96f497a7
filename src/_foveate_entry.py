"""The `foveate` command. It lies outside the package, whose import loads PyTorch and takes seconds."""

import signal


def main() -> None:
    # Nothing needs cleaning up yet, so Ctrl-C may end the process at once, with no traceback.
    handler = signal.getsignal(signal.SIGINT)
    if handler is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from foveate import cli

    signal.signal(signal.SIGINT, handler)
    cli.main()
