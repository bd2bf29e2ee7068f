"""Small sweeps, and a policy that fails only once it trains."""

from pathlib import Path

from onav.policies import GRU
from onav.support.yaml_text import as_yaml

NAMES = [f"width={width}_seed={seed}" for width in (8, 16) for seed in (0, 1)]


class Fragile(GRU):
    """If it is `fragile`, it fails in training until a file named `mended` exists."""

    def __init__(self, spec, *, fragile: bool = False, **options):
        super().__init__(spec, **options)
        self.fragile = fragile

    def recall(self, tokens, steps, memory):
        if self.fragile and self.training and not Path("mended").exists():
            raise ValueError("a fault of the user's")
        return super().recall(tokens, steps, memory)


def write_sweep(folder, frames, houses, **changes):
    """Two sizes of encoded frames by two seeds. A section that is None is left out."""
    content = {
        "config": "tiny-gru",
        "data": str(frames),
        "train": {"schedule.steps": 2, "batch_size": 2, "policy.inputs": ["rgb", "goal"]},
        "grid": {"encoders.rgb.width": [8, 16], "seed": [0, 1]},
        "encode": {"workers": 0},
        "eval": {
            "episodes": str(houses / "val"),
            "scenes": str(houses / "scenes"),
            "sim": "builtin",
            "workers": 0,
            "limit": 2,
            "sample": True,
            "insist": True,
        },
    }
    for section, change in changes.items():
        is_added = section in ("train", "eval") and change is not None
        content[section] = content[section] | change if is_added else change
    path = folder / "sweep.yaml"
    path.write_text(as_yaml({key: each for key, each in content.items() if each is not None}))
    return path


def rows_of(out):
    """The cells of table.md's first table, by their columns' titles."""
    lines = (out / "table.md").read_text().split("\n\n")[1].replace("\\", "").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(header, row, strict=True)) for row in rows]
