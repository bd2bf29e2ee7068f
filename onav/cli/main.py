"""The `onav` command. A subcommand imports its libraries only when it is run."""

import errno
import os
import sys
from collections.abc import Sequence
from contextlib import nullcontext

from onav.cli import commands
from onav.cli.parser import Parser
from onav.support.errors import OnavError, did_you_mean, log_to_stderr, printable
from onav.support.files import without_credentials
from onav.support.imports import own_the_process
from onav.support.signals import requeueing_on_warning
from onav.support.version import __version__

_COMMANDS = {
    "demo": "do the whole job on generated houses, with no download",
    "doctor": "check this machine, and say how to cure what is wrong",
    "houses": "generate houses and their episodes",
    "episodes": "make episodes for any scenes",
    "record": "record scripted demonstrations, or label a policy's episodes",
    "pack": "replay demonstrations into WebDataset shards",
    "encode": "derive a recipe's dataset from stored frames, with no simulator",
    "import-rim": "import onav_rim's features or a checkpoint",
    "inspect": "show what a dataset or an episode file holds",
    "verify": "check every byte of a packed dataset",
    "train": "train a policy, or continue a run",
    "dagger": "train in rounds on an expert's labels of the policy's own episodes",
    "validate": "score a policy on packed demonstrations",
    "eval": "score an agent on episodes in a simulator",
    "report": "compare evaluations in a table or on a page",
    "film": "film chosen episodes of an evaluation",
    "export": "write a policy as ONNX, with an agent that needs no torch",
    "card": "write a policy's model card, with its scores",
    "slurm": "copy the sbatch scripts into a folder",
}
_JOBS = ("episodes", "record", "pack", "encode", "dagger", "eval")


def _usage() -> str:
    listed = "".join(f"  {name:<12}{summary}\n" for name, summary in _COMMANDS.items())
    return (
        "usage: onav COMMAND [options]\n\nOffline imitation learning for embodied navigation."
        f"\n\n{listed}\n`onav COMMAND --help` lists a command's options."
        " `onav --version` prints the version."
    )


def _dispatch(arguments: Sequence[str]) -> None:
    name = arguments[0] if arguments else "--help"
    if name in ("-h", "--help"):
        print(_usage())
    elif name == "--version":
        print(f"onav {__version__}")
    elif name in _COMMANDS:
        command = getattr(commands, f"{name.replace('-', '_')}_command")
        with requeueing_on_warning() if name in _JOBS else nullcontext():
            command(Parser(f"onav {name}", _COMMANDS[name], arguments[1:]))
    else:
        raise OnavError(f"There is no command {name}. {did_you_mean(name, _COMMANDS)}")


def main(arguments: Sequence[str] | None = None) -> int:
    log_to_stderr()
    if arguments is None:
        own_the_process()
    try:
        _dispatch(sys.argv[1:] if arguments is None else arguments)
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
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cure = "Free some space" if is_full else "Check the path and its permissions"
        message = f"{error.filename or 'A file'}: {error.strerror}. {cure}, then run this again."
    except KeyboardInterrupt:
        print("Interrupted. The same command continues.", file=sys.stderr)
        return 130
    print(f"error: {printable(without_credentials(message))}", file=sys.stderr)
    return 1
