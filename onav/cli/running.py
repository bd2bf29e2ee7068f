"""The commands that get a user going."""

from onav.cli.parser import Parser
from onav.support.errors import OnavError, printable
from onav.support.files import copy_file, local_path
from onav.support.settings import shipped_folder


def demo_command(parser: Parser) -> None:
    parser.option("out", "DIR", "default: runs/demo")
    parser.simulator(default="builtin")
    parser.switch("quick", "a few houses and steps, to check the machinery; it will not navigate")
    options = parser.parse()
    from onav.demo import demo
    from onav.sim.jobs.runtime import Runtime

    out = local_path(options.pop("out", "runs/demo"))
    quick = options.pop("quick", False)
    table, page = demo(out, Runtime(**{"sim": "builtin", **options}), quick)
    print(f"{table}\nOpen {page} to see the episodes.")


def doctor_command(parser: Parser) -> None:
    parser.simulator()
    parser.option(
        "config", "RECIPE", "also fetch this recipe's encoders, for nodes with no network"
    )
    parser.epilog = "With --config, any recipe setting is an option too."
    options = parser.parse(takes_settings=True)
    from onav.doctor import examine

    failures = 0
    for finding in examine(**options):
        print(
            f"{'ok  ' if finding.passed else 'FAIL'}  {finding.check}: {printable(finding.detail)}",
            flush=True,
        )
        failures += not finding.passed
    if failures:
        raise OnavError(f"{failures} check(s) failed. Each says its cure above.")


def slurm_command(parser: Parser) -> None:
    parser.path("out", "DIR", "where the scripts go")
    out = local_path(parser.parse()["out"])
    scripts = sorted(shipped_folder("slurm").iterdir())
    for script in scripts:
        target = out / script.name
        if target.exists() and target.read_bytes() != script.read_bytes():
            raise OnavError(f"{target} exists and differs. Move it, or choose another --out.")
    for script in scripts:
        copy_file(script, out / script.name)
        print(out / script.name)
