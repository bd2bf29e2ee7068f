"""The `onav` command. A subcommand imports its libraries only when it is run."""

import errno
import os
import sys
from collections.abc import Sequence

from onav.cli.commands import COMMANDS
from onav.cli.parser import Parser
from onav.support.errors import OnavError, did_you_mean, log_to_stderr, print_error
from onav.support.files import without_credentials
from onav.support.imports import own_the_process
from onav.support.signals import requeueing_on_warning
from onav.support.version import __version__

_JOBS = ("episodes", "record", "pack", "encode", "import", "dagger", "reinforce", "eval")
"""These commands stop and requeue themselves at Slurm's warning. Training saves first."""


def _usage() -> str:
    lines = ["usage: onav COMMAND [options]", ""]
    lines += ["Offline imitation learning for embodied navigation.", ""]
    for name, command in COMMANDS.items():
        lines.append(f"  {name:<12}{command.__doc__}")
    lines.append("")
    lines.append(
        "`onav COMMAND --help` lists a command's options. `onav --version` prints the version."
    )
    return "\n".join(lines)


def _dispatch(name: str = "--help", *arguments: str) -> None:
    if name in ("-h", "--help"):
        print(_usage())
        return
    if name == "--version":
        print(f"onav {__version__}")
        return
    if name not in COMMANDS:
        raise OnavError(f"There is no command {name}. {did_you_mean(name, COMMANDS)}")
    command = COMMANDS[name]
    parser = Parser(f"onav {name}", command.__doc__, arguments)
    if name in _JOBS:
        with requeueing_on_warning():
            command(parser)
    else:
        command(parser)


def _explain(error: OSError) -> str:
    cure = "Check the path and its permissions"
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        cure = "Free some space"
    return f"{error.filename or 'A file'}: {error.strerror}. {cure}, then run this again."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. With no `arguments`, it is the whole program."""
    log_to_stderr()
    if arguments is None:
        own_the_process()
        arguments = sys.argv[1:]
    try:
        _dispatch(*arguments)
        sys.stdout.flush()
        return 0
    except OnavError as error:
        message = str(error)
    except BrokenPipeError:  # `onav ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        if error.strerror is None:
            raise
        message = _explain(error)
    except KeyboardInterrupt:
        print("Interrupted. The same command continues.", file=sys.stderr)
        return 130
    print_error(without_credentials(message))
    return 1
