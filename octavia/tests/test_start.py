import pytest
from oslo_config import cfg

from evpulse_octavia import require_supported, zones

BLUE = "6b1e0c52-3f7a-4d19-8e44-0a9c5d2f7b01"
GREEN = "c84d7a10-95be-4c63-b2f8-1e6f3a0d9c02"


@pytest.fixture
def read(tmp_path):
    def read(line):
        path, conf = tmp_path / "octavia.conf", cfg.ConfigOpts()
        path.write_text(f"[ovn_evpulse]\n{line}\n")
        conf(args=["--config-file", str(path)])
        return zones.read(conf)

    return read


@pytest.mark.parametrize(
    "pairs",
    [
        f"{BLUE}:blue,{GREEN}:green",
        f"{BLUE} : blue , {GREEN} : green\r",
        f'"{BLUE.upper()}:blue,{GREEN.replace("-", "")}:green"',
        f"{BLUE}:blue,\n    {GREEN}:green",
    ],
)
def test_zones_are_read_as_people_type_them(read, pairs):
    assert read(f"zones = {pairs}") == {BLUE: "blue", GREEN: "green"}


@pytest.mark.parametrize(
    ("pairs", "cause"),
    [
        ("blue:blue", "'blue' is not a network's id"),
        (f"{BLUE}:", "'' is not a zone"),
        (f"{BLUE}:{'z' * 129}", "1 to 128 bytes"),
        (f"{BLUE}:blue {GREEN}:green", "commas between them"),
        (f"{BLUE}:blue,{BLUE.upper()}:green", "is given twice"),
    ],
)
def test_a_wrong_pair_is_named(read, pairs, cause):
    with pytest.raises(ValueError, match=cause):
        read(f"zones = {pairs}")


def test_only_the_tested_major_version_is_supported():
    require_supported("11.0.1.dev3")
    for version in ["10.0.0", "12.0.0", "110.0"]:
        with pytest.raises(ImportError, match=f"ovn-octavia-provider {version};"):
            require_supported(version)
