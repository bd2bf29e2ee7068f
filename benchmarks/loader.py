"""From disk to padded tensors, beside onav_rim's path from LMDB if its checkout is given.

python -m benchmarks.loader [ONAV_RIM_CHECKOUT]

Both read from the page cache in one thread. onav_rim's side needs msgpack and msgpack-numpy.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks import measure, peer
from benchmarks.synthetic import GOALS, log_normal_lengths, random_samples, write_dataset
from onav.data.corpus import Corpus
from onav.data.examples import Examples
from onav.data.loader import Loader
from onav.data.pipeline import Pipeline
from onav.spec.data_spec import DataSpec

LENGTHS = log_normal_lengths(256, 500)


def _steps_per_second(epoch: Callable[[], None]) -> float:
    epoch()
    started = time.perf_counter()
    for _ in range(2):
        epoch()
    return 2 * sum(LENGTHS) / (time.perf_counter() - started)


def ours(folder: Path) -> float:
    corpus = Corpus([write_dataset(folder / "shards", random_samples(LENGTHS, 2048))])
    pipeline = Pipeline(DataSpec(corpus.inputs.protocol, corpus.inputs.streams)).towards(
        ["rgb", "depth"], ["labels"]
    )
    examples = Examples(goals=GOALS, pipeline=pipeline, inflection_weight=3.5)
    sizes = {"batch_size": 32, "window": 500, "max_steps": 500, "budget": 1024}
    loader = Loader(
        demonstrations=corpus.demonstrations, examples=examples, seed=0, recurrent=False, **sizes
    )

    def epoch() -> None:
        for _ in loader:
            pass

    return _steps_per_second(epoch)


def theirs(folder: Path, checkout: Path) -> float:
    import lmdb
    import msgpack
    import msgpack_numpy  # noqa: F401  Before `peer.load` would put a stand-in in its place.

    peer.load(checkout)
    from offline_bc.data.dataset import NavDemoDataset, collate_fn
    from offline_bc.models.onav_base import NavILBaseModel

    for kind in ("meta", "rgb", "depth"):
        (folder / kind).mkdir()
        with (
            lmdb.open(str(folder / kind / "scene"), map_size=2**32) as store,
            store.begin(write=True) as out,
        ):
            for sample in random_samples(LENGTHS, 2048):
                item = peer.as_item(sample.arrays)
                meta = {k: item[k].tolist() for k in ("gps", "compass", "demonstration")}
                meta |= {"objectgoal": 0, "object_category": "chair"}
                # As its extraction stores them: CLIP's features in float16, depth's in float32.
                stored = {
                    "meta": meta,
                    "rgb": sample.arrays["rgb"],
                    "depth": item["depth_features"],
                }
                out.put(sample.episode_id.encode(), msgpack.packb(stored[kind]))
    folders = {f"{kind}_ft_dir": str(folder / kind) for kind in ("rgb", "depth")}
    dataset = NavDemoDataset("*", meta_dir=str(folder / "meta"), inflection_weight=3.5, **folders)

    def epoch() -> None:
        for batch in torch.utils.data.DataLoader(dataset, 32, shuffle=True, collate_fn=collate_fn):
            NavILBaseModel.prepare_batch(peer.Config(device="cpu"), batch)

    return _steps_per_second(epoch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(measure.hardware())
    with tempfile.TemporaryDirectory() as scratch:
        print(f"onav: {ours(Path(scratch)):,.0f} steps/s")
        if sys.argv[1:]:
            print(f"onav_rim: {theirs(Path(scratch), Path(sys.argv[1])):,.0f} steps/s")
