"""The commands. Each calls its function in the library, and prints the result.

A command's docstring is its summary in `onav --help`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import onav
from onav.cli.parser import Parser
from onav.cli.printing import print_account, print_evaluations, print_result, print_snapshots
from onav.support.errors import OnavError, log, one_line, printable
from onav.support.files import copy_file, local_path
from onav.support.settings import shipped_folder
from onav.support.signals import noting_signals
from onav.support.storage import place_of
from onav.training.launch.placement import given_placement


def demo_command(parser: Parser) -> None:
    """Do the whole job on generated houses, with no download."""
    from onav.demo import demo

    parser.add_arguments_of(demo)
    options = parser.parse()
    table, page = demo(**options)
    print(table)
    if options.get("quick"):
        print("--quick only checks the installation, so its policy does not navigate.")
    print(f"Open {page} to see the episodes.")


def doctor_command(parser: Parser) -> None:
    """Check this machine, and say how to cure what is wrong."""
    from onav.doctor import examine

    parser.add_arguments_of(examine)
    parser.epilog = "With --config, any recipe setting is an option too."
    failures = 0
    for finding in examine(**parser.parse()):
        verdict = "ok  " if finding.passed else "FAIL"
        print(f"{verdict}  {finding.check}: {printable(finding.detail)}", flush=True)
        failures += not finding.passed
    if failures:
        raise OnavError(f"{failures} check(s) failed. Each says its cure above.")


def houses_command(parser: Parser) -> None:
    """Generate houses and their episodes."""
    parser.add_arguments_of(onav.make_houses)
    options = parser.parse()
    onav.make_houses(**options)
    print(options["out"])


def episodes_command(parser: Parser) -> None:
    """Make episodes for any scenes."""
    parser.add_arguments_of(onav.make_episodes, without=("model_devices", "cuda_graphs"))
    tally = onav.make_episodes(**parser.parse())
    if tally:
        print_result({**tally, "left_out": len(tally["left_out"])})


def record_command(parser: Parser) -> None:
    """Record scripted demonstrations, or label a policy's episodes."""
    parser.add_arguments_of(onav.record)
    parser.epilog = "With --config, any recipe setting is an option too."
    tally = onav.record(**parser.parse())
    if tally:
        print_result({**tally, "crashed": len(tally["crashed"])})


def pack_command(parser: Parser) -> None:
    """Replay demonstrations into WebDataset shards."""
    parser.add_arguments_of(onav.pack, without=["cuda_graphs"])
    parser.epilog = "Any recipe setting is an option too, such as --packing.failed leave-out."
    options = parser.parse()
    print_account(onav.pack(**options), options["out"])


def encode_command(parser: Parser) -> None:
    """Derive a recipe's dataset from stored frames, with no simulator."""
    parser.add_arguments_of(
        onav.encode, without=("sim", "habitat_python", "render_devices", "cuda_graphs")
    )
    parser.epilog = "Any recipe setting is an option too, such as --encoders.rgb.output tokens."
    options = parser.parse()
    print_account(onav.encode(**options), options["out"])


def import_command(parser: Parser) -> None:
    """Write a dataset of frames from published data or a robot's logs."""
    unread = ("sim", "habitat_python", "render_devices", "model_devices", "cuda_graphs")
    parser.add_arguments_of(onav.import_dataset, positional=("kind", "source"), without=unread)
    parser.epilog = "How frames are stored is an option too, such as --frames.rgb.width 224."
    options = parser.parse()
    account = onav.import_dataset(**options)
    if account:
        del account["left_out_or_cut"]
        print_result({**account, "account": Path(options["out"], "account.json")})


def import_rim_command(parser: Parser) -> None:
    """Import onav_rim's features or a checkpoint."""
    parser.add_argument("kind", choices=("features", "checkpoint"), help="What to import.")
    parser.add_argument("source", help="The feature store's folder, or the checkpoint file.")
    parser.add_argument("--out", required=True, help="The dataset or policy folder to write.")
    parser.add_arguments_of(onav.import_rim_features, without=("source", "out"))
    parser.add_arguments_of(
        onav.import_rim_checkpoint, without=("source", "out", "like", "trust_code")
    )
    options = parser.parse()
    kind = options.pop("kind")
    for name in {"features": ("config", "goal_vectors"), "checkpoint": ("rgb",)}[kind]:
        if name in options:
            raise OnavError(f"--{name} does not apply to `onav import-rim {kind}`.")
    if kind == "features":
        onav.import_rim_features(**options)
    else:
        onav.import_rim_checkpoint(**options)
    print(options["out"])


def inspect_command(parser: Parser) -> None:
    """Describe a run, a policy, a dataset, episodes or a source to import."""
    parser.add_arguments_of(onav.inspect, positional=["path"])
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    parser.add_argument(
        "--draw", help="Draw a packed demonstration: its number, key or SCENE/EPISODE_ID."
    )
    parser.add_argument("--out", help="Where to draw it. Default: demonstration.png.")
    options = parser.parse()
    as_json = options.pop("json", False)
    if "draw" in options:
        if as_json or "protocol" in options:
            raise OnavError("--json and --protocol have no effect with --draw.")
        from onav.data.drawing import draw_demonstration
        from onav.formats.dataset import Dataset

        out = local_path(options.get("out", "demonstration.png"))
        dataset = Dataset(place_of(options["path"]), builds=False)
        draw_demonstration(dataset, options["draw"], out)
        print(out)
    elif "out" in options:
        raise OnavError("--out goes with --draw.")
    else:
        print_result(onav.inspect(**options), as_json)


def verify_command(parser: Parser) -> None:
    """Check every byte of a packed dataset."""
    parser.add_argument("dataset", help="A packed dataset, or its URL.")
    dataset = parser.parse()["dataset"]
    onav.verify(dataset)
    print(f"{dataset} is intact.")


def _is_first_rank(options: dict[str, Any]) -> bool:
    """Return True in the one rank that prints, since under srun and torchrun all run a command."""
    placement = given_placement(options.get("devices"), options.get("nodes"))
    return placement is None or placement.rank == 0


def train_command(parser: Parser) -> None:
    """Train a policy, or continue a run."""
    # Signals are noted from before the slow imports, so that an early one does not kill the job.
    with noting_signals():
        # On the command line, callbacks and loggers are settings of the recipe.
        parser.add_arguments_of(onav.train, without=("callbacks", "loggers"))
        parser.epilog = (
            "Any recipe setting is an option too: --batch_size N (the global batch), "
            "--seed N, --policy.dropout P, --step_budget N, --precision auto, --wandb.mode online, "
            "and so on. The manual's page on recipes lists them."
        )
        options = parser.parse()
        policy = onav.train(**options)
    if _is_first_rank(options):
        print(policy)


def dagger_command(parser: Parser) -> None:
    """Train in rounds on an expert's labels of the policy's own episodes."""
    parser.add_arguments_of(onav.run_dagger)
    parser.epilog = "Any recipe setting is an option too, such as --dagger.episodes 5000."
    options = parser.parse()
    _print_rounds(onav.run_dagger(**options), options, "corrected_steps")


def reinforce_command(parser: Parser) -> None:
    """Improve a policy in rounds of its own rollouts, with no expert."""
    parser.add_arguments_of(onav.reinforce)
    parser.epilog = "Recipe settings are options too, such as --reinforce.reward success."
    options = parser.parse()
    _print_rounds(onav.reinforce(**options), options, "mean_reward")


def _print_rounds(result: dict[str, Any], options: dict[str, Any], own_figure: str) -> None:
    has_ranks = options.get("only") == "train" and not options.get("dry_run")
    if has_ranks and not _is_first_rank(options):
        return
    figures = ("demonstrations", "successes", "steps", own_figure)
    for number, tally in enumerate(result["rounds"], start=1):
        print_result({f"round {number}": {name: tally[name] for name in figures}})
    print(result["policy"] or f"stages left: {', '.join(result['stages_left'])}")


def sweep_command(parser: Parser) -> None:
    """Train and evaluate a grid of settings and seeds, here or on Slurm."""
    parser.add_arguments_of(onav.sweep, positional=["file"])
    result = onav.sweep(**parser.parse())
    if result["table"]:
        print(result["table"], end="")
        return
    for name, state in result["runs"].items():
        print(f"{name}: {state}")


def validate_command(parser: Parser) -> None:
    """Score a policy on packed demonstrations."""
    parser.add_arguments_of(onav.validate)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    options = parser.parse()
    as_json = options.pop("json", False)
    print_result(onav.validate(**options), as_json)


def eval_command(parser: Parser) -> None:
    """Score an agent on episodes in a simulator."""
    parser.add_arguments_of(onav.evaluate, several=["policy"])
    parser.add_argument(
        "--snapshots",
        action="store_true",
        help="Score each snapshot of the run that --policy names, and keep the best as OUT/best.",
    )
    parser.add_arguments_of(
        onav.evaluate_snapshots, without=("run", "episodes", "scenes", "out", "options")
    )
    parser.epilog = "With several policies, each gets a folder of its own in OUT."
    options = parser.parse()
    policies = options.pop("policy")
    for_snapshots = options.keys() & {"best_by", "follow", "patience"}
    if options.pop("snapshots", False):
        if len(policies) > 1:
            raise OnavError("--snapshots takes one run in --policy.")
        print_snapshots(onav.evaluate_snapshots(policies[0], **options), options["out"])
    elif for_snapshots:
        raise OnavError(f"--{min(for_snapshots)} goes with --snapshots.")
    elif len(policies) > 1:
        from onav.evaluation.several import evaluate_several

        print_evaluations(evaluate_several(policies, **options))
    else:
        print_evaluations({options["out"]: onav.evaluate(policies[0], **options)})


def report_command(parser: Parser) -> None:
    """Compare evaluations in a table or on a page."""
    parser.add_arguments_of(onav.report, positional=["evaluations"])
    options = parser.parse()
    print(onav.report(**options), end="")
    if "out" in options:
        log.info(f"Wrote {options['out']}")


def film_command(parser: Parser) -> None:
    """Film chosen episodes of an evaluation."""
    unread = ("sim", "part", "cuda_graphs")
    parser.add_arguments_of(onav.film, positional=["evaluation"], without=unread)
    for video in onav.film(**parser.parse()):
        print(one_line(str(video)))


def export_command(parser: Parser) -> None:
    """Write a policy as ONNX, with an agent that needs no torch."""
    parser.add_arguments_of(onav.export, without=["goal_table"])
    parser.add_argument("--goal_table", help="The episode file whose goal ids the agent will get.")
    options = parser.parse()
    print_result(onav.export(**options) | {"folder": options["out"]})


def merge_command(parser: Parser) -> None:
    """Write a vision-language policy as a model that transformers loads."""
    parser.add_arguments_of(onav.merge)
    print(onav.merge(**parser.parse()))


def card_command(parser: Parser) -> None:
    """Write a policy's model card, with its scores."""
    parser.add_arguments_of(onav.write_model_card)
    print(onav.write_model_card(**parser.parse()))


def slurm_command(parser: Parser) -> None:
    """Copy the sbatch scripts into a folder."""
    parser.add_argument("--out", required=True, help="Where the scripts go.")
    out = local_path(parser.parse()["out"])
    scripts = sorted(shipped_folder("slurm").iterdir())
    for script in scripts:
        target = out / script.name
        if target.exists() and target.read_bytes() != script.read_bytes():
            raise OnavError(f"{target} exists and differs. Move it, or choose another --out.")
    for script in scripts:
        copy_file(script, out / script.name)
        print(out / script.name)


COMMANDS: dict[str, Callable[[Parser], None]] = {
    "demo": demo_command,
    "doctor": doctor_command,
    "houses": houses_command,
    "episodes": episodes_command,
    "record": record_command,
    "pack": pack_command,
    "encode": encode_command,
    "import": import_command,
    "import-rim": import_rim_command,
    "inspect": inspect_command,
    "verify": verify_command,
    "train": train_command,
    "dagger": dagger_command,
    "reinforce": reinforce_command,
    "sweep": sweep_command,
    "validate": validate_command,
    "eval": eval_command,
    "report": report_command,
    "film": film_command,
    "export": export_command,
    "merge": merge_command,
    "card": card_command,
    "slurm": slurm_command,
}
