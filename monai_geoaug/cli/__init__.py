"""The ``monai-geoaug`` command."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from tqdm.auto import tqdm

from monai_geoaug.cli import augment, demo, fit, info, preview
from monai_geoaug.io.files import unwrapped
from monai_geoaug.version import VERSION

_NAME = "monai-geoaug"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{_NAME}: error: {message}. See {self.prog} --help.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=_NAME, description="Learned, invertible, fold-free deformation augmentation for MONAI.")
    parser.add_argument("--version", action="version", version=f"{_NAME} {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, fit, augment, preview, info):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.configure(command)
        command.add_argument("-q", "--quiet", action="store_true", help="show no progress bars")
        command.add_argument("--traceback", action="store_true", help="show where an error arose")
        command.set_defaults(run=module.run)
    return parser


def _report(kind: str, message: object) -> None:
    tqdm.write(f"{_NAME}: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _report("warning", message)


def _cause(error: BaseException) -> str:
    """The message beneath the wrappers that ``Compose`` adds. An unforeseen error keeps the name of its type."""
    error = unwrapped(error)
    return str(error) if isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {error}"


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _report("error", "interrupted")
        return 130
    except BrokenPipeError:
        # The reader has gone, as head does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.traceback:
            raise
        _report("error", _cause(error))
        return 1
    return 0
