import pytest

from cloud_agents.system.units import upper_bound


@pytest.mark.parametrize(
    ("count", "said"),
    [(1.34e9, "1.4 GB"), (1.3e9, "1.3 GB"), (999.2e6, "1.0 GB"), (612.3e6, "613 MB")],
)
def test_an_estimate_is_never_rounded_down(count, said):
    assert upper_bound(count) == f"up to about {said}"
