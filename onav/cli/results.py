"""The commands that score agents and compare the scores."""

import onav
from onav.cli.parser import Parser, print_result
from onav.support.errors import OnavError, log
from onav.support.settings import parse_yaml


def eval_command(parser: Parser) -> None:
    parser.path(
        "policy",
        "POLICY",
        "a policy folder, run or checkpoint; random, replay, frontier or shortest-path; or the "
        "path of a class with reset(goal) and act(observations)",
    )
    parser.path("episodes", "FILE", "a Habitat split file, its folder, or one content file")
    parser.job(default_protocol="the policy's; hm3d-small for scripted agents")
    parser.choice_of_two("sample", "sample actions (default: take the likeliest)")
    parser.option("temperature", "X", "with --sample, below 1 is nearer to greedy (default: 1)")
    parser.option("seed", "N", "each episode's randomness follows from it (default: 0)")
    parser.choice_of_two(
        "mask_blocked", "never repeat a blocked action (default: if trained without blocked steps)"
    )
    parser.option(
        "odometry_tolerance", "X", "metres and radians that count as blocked (default: 1e-4)"
    )
    parser.switch("insist", "go on with a camera, body or goal that the policy was not trained for")
    parser.option("lanes", "N", "episodes that each worker plays at once (default: 8)")
    parser.option("agent_options", "YAML", "keyword arguments for a class, as '{name: value}'")
    parser.option("videos", "N", "film the first N episodes")
    parser.switch("wandb", "add the scores and videos to the policy's wandb run")
    options = parser.parse()
    if "agent_options" in options:
        options["agent_options"] = parse_yaml(options["agent_options"], "--agent_options")
        if not isinstance(options["agent_options"], dict):
            raise OnavError("Write --agent_options as '{name: value, ...}'.")
    if summary := onav.evaluate(**options):
        print(onav.report(options["out"]))
        print_result({"failures": summary["causes"]})


def report_command(parser: Parser) -> None:
    parser.add_argument("evaluations", nargs="+", metavar="DIR", help="folders from `onav eval`")
    parser.option("out", "FILE", "also write it: .html for the page, or .md, .tex or .csv")
    options = parser.parse()
    print(onav.report(**options), end="")
    if "out" in options:
        log.info(f"Wrote {options['out']}")
