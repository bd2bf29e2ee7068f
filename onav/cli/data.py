"""The commands that make and look at data."""

from pathlib import Path

import onav
from onav.cli.parser import Parser, print_result
from onav.support.errors import OnavError
from onav.support.files import local_path

_SPLIT = "a Habitat split file, its folder, or one content file"


def houses_command(parser: Parser) -> None:
    parser.path("out", "DIR", "gets scenes/, and a folder of episodes for each split")
    for split, count in (("train", 100), ("val", 20), ("test", 0)):
        parser.option(split, "N", f"houses in the {split} split (default: {count})")
    parser.option("episodes_per_house", "N", "default: 10")
    parser.option("min_rooms", "N", "default: 4")
    parser.option("max_rooms", "N", "default: 6")
    parser.option("seed", "N", "default: 0")
    parser.option("timeout", "X", "seconds before a silent worker ends the job (default: 600)")
    options = parser.parse()
    onav.make_houses(**options)
    print(options["out"])


def record_command(parser: Parser) -> None:
    parser.path("episodes", "FILE", _SPLIT)
    parser.job(default_protocol="hm3d-small")
    parser.add_argument(
        "--demonstrator", choices=("frontier", "shortest-path"), help="default: frontier"
    )
    parser.option(
        "noise", "X", "the share of random actions, labelled for recovery (default: 0.15)"
    )
    parser.option("seed", "N", "default: 0")
    options = parser.parse()
    if tally := onav.record(**options):
        print_result({**tally, "crashed": len(tally["crashed"])})


def pack_command(parser: Parser) -> None:
    parser.path("demos", "FILE", _SPLIT)
    parser.job(default_protocol="the recipe's")
    parser.option("config", "RECIPE", "a name or a file (default: tiny-transformer)")
    parser.epilog = "Any recipe setting is an option too, such as --packing.failed leave-out."
    options = parser.parse(takes_settings=True)
    if account := onav.pack(**options):
        totals = {
            k: v for k, v in account.items() if k not in ("scenes", "left_out_failed_or_drifted")
        }
        print_result({**totals, "account for each scene": Path(options["out"], "account.json")})


def import_rim_command(parser: Parser) -> None:
    parser.add_argument("kind", choices=("features", "checkpoint"))
    parser.add_argument("source", help="the feature store's folder, or the checkpoint file")
    parser.path("out", "DIR", "the dataset or policy folder to write")
    parser.option("like", "POLICY|RECIPE", "supplies the encoders and protocol, as assumed")
    parser.option(
        "config", "FILE", "checkpoint: its settings (default: ../logs/training_config.yaml)"
    )
    parser.option("goal_vectors", "FILE", "checkpoint: its obj_embed_file, as .npz or .json")
    parser.option("rgb", "NAME", "features: which folder of rgb_fts/, if there are several")
    options = parser.parse()
    kind = options.pop("kind")
    for name in {"features": ("config", "goal_vectors"), "checkpoint": ("rgb",)}[kind]:
        if name in options:
            raise OnavError(f"--{name} does not apply to `onav import-rim {kind}`.")
    (onav.import_rim_features if kind == "features" else onav.import_rim_checkpoint)(**options)
    print(options["out"])


def inspect_command(parser: Parser) -> None:
    parser.add_argument("path", type=Path, help=f"a packed dataset, or {_SPLIT}")
    parser.switch("json", "print JSON")
    parser.option(
        "draw", "WHICH", "draw a packed demonstration: its number, key or SCENE/EPISODE_ID"
    )
    parser.option("out", "FILE", "where to draw it (default: demonstration.png)")
    options = parser.parse()
    if "draw" in options:
        from onav.data.dataset import Dataset
        from onav.data.drawing import draw_demonstration

        out = local_path(options.get("out", "demonstration.png"))
        draw_demonstration(Dataset(options["path"]), options["draw"], out)
        print(out)
    elif "out" in options:
        raise OnavError("--out goes with --draw.")
    else:
        print_result(onav.inspect(options["path"]), "json" in options)


def verify_command(parser: Parser) -> None:
    parser.add_argument("dataset", help="a packed dataset")
    dataset = parser.parse()["dataset"]
    onav.verify(dataset)
    print(f"{dataset} is intact.")
