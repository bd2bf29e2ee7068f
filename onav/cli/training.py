"""The commands that train and validate."""

import onav
from onav.cli.parser import Parser, print_result
from onav.support.signals import noting_signals


def train_command(parser: Parser) -> None:
    parser.path("config", "RECIPE", "a name, such as tiny-transformer or mp3d-rim, or a file")
    parser.path("data", "DIR", "one or more packed datasets", nargs="+", action="extend")
    parser.path("out", "RUN", "run the same command again to continue in it")
    parser.option("devices", "N", "ranks on each node (default: the GPUs in sight, or 1)")
    parser.option("nodes", "N", "checked against what srun or torchrun started")
    parser.option("steps", "N", "where to stop (default: the end of the schedule)")
    parser.option("init", "POLICY", "start from this policy's weights")
    parser.option("resume", "FILE", "continue from this checkpoint")
    parser.option("timeout", "X", "seconds before a silent rank ends the job (default: 1800)")
    parser.option("strategy", "NAME", "only ddp")
    parser.epilog = (
        "Any recipe setting is an option too: --batch_size N (the global batch), "
        "--seed N, --policy.dropout P, --step_budget N, --precision auto, --wandb.mode online, "
        "and so on. docs/recipes.md lists them."
    )
    # From before the slow imports, so that an early warning from Slurm does not kill the job.
    with noting_signals():
        options = parser.parse(takes_settings=True)
        print(onav.train(**options))


def validate_command(parser: Parser) -> None:
    parser.path("policy", "DIR", "a policy folder, a run or a checkpoint")
    parser.path("data", "DIR", "one or more packed datasets", nargs="+", action="extend")
    parser.switch("json", "print JSON")
    options = parser.parse()
    print_result(onav.validate(options["policy"], options["data"]), "json" in options)
