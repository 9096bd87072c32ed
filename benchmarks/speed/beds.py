"""The hosts of each bed. The first is the fastest, and also has the driver."""

from tests.support.testbed import Host

BEDS = {
    "equal": [Host("a", cpus=1), Host("b", cpus=1)],
    "uneven": [Host("a", 1e9, cpus=1), Host("b", 1e9, cpus=1 / 3)],
    "four": [Host(name, 100e6, cpus=cpus) for name, cpus in zip("abcd", (0.5, 0.5, 0.25, 0.25), strict=True)],
    "wan": [Host(name, 100e6, delay_s=0.0125, cpus=1) for name in "ab"],
}


def hosts_of(bed):
    """A number stands for two equal hosts on a link of so many Mbit/s."""
    return BEDS.get(bed) or [Host(name, float(bed) * 1e6, cpus=1) for name in "ab"]
