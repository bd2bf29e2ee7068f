import pytest

import onav
from tests.helpers import HERE
from tests.stairs.house import ClimbingSimulator, write_house

SMALL = {"width": 16, "height": 12}


@pytest.fixture(scope="module", autouse=True)
def builtin_simulator_climbs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onav.sim.builtin.simulator.BuiltinSimulator", ClimbingSimulator)
        yield


@pytest.fixture(scope="session")
def house(once):
    return once("house with stairs", write_house)


@pytest.fixture(scope="session")
def pack_walks(once, house):
    def pack(name, runtime=HERE, **options):
        inputs = (house / "demos.json.gz", house / "scenes")
        return once(name, lambda out: onav.pack(*inputs, out, runtime=runtime, **options))

    return pack
