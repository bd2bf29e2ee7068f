"""Whether the demo's task needs searching: python -m benchmarks.searching runs/demo"""

import json
import random
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onav
from onav.demo import ACTING
from onav.scenes.episodes import GOAL_TABLE


class Spinner:
    """Turns once around, then stops."""

    def reset(self, goal: str) -> None:
        self._actions = iter(["TURN_LEFT"] * 12 + ["STOP"])

    def act(self, observations: Mapping[str, Any]) -> str:
        return next(self._actions)


class Misled:
    """A trained policy that is told another of HM3D's goals, drawn at random."""

    def __init__(
        self, *, policy: str, sample: bool = False, temperature: float | None = None
    ) -> None:
        self._agent = onav.load_agent(policy, sample=sample, temperature=temperature)

    def reset(self, goal: str) -> None:
        self._agent.reset(random.choice([other for other in GOAL_TABLE if other != goal]))

    def act(self, observations: Mapping[str, Any]) -> int:
        return self._agent.act(observations)


if __name__ == "__main__":
    demo, runtime = Path(sys.argv[1]), onav.Runtime(sim="builtin")
    misled = {"policy": str(demo / "run"), **{k: ACTING[k] for k in ("sample", "temperature")}}
    for agent, options in (("Spinner", None), ("Misled", misled)):
        with tempfile.TemporaryDirectory() as out:
            where = (demo / "unseen" / "test", demo / "unseen" / "scenes", out)
            name = f"benchmarks.searching.{agent}"
            onav.evaluate(
                name, *where, protocol="hm3d-small", agent_options=options, runtime=runtime
            )
            results = list(map(json.loads, Path(out, "episodes.jsonl").read_text().splitlines()))
        saw, success = (sum(r[k] for r in results) / len(results) for k in ("saw_goal", "success"))
        print(
            f"{agent}: saw the goal in {saw:.1%} of {len(results)}, and succeeded in {success:.1%}"
        )
