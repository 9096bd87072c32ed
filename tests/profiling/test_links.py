import itertools

import pytest

from planner.driver.session import Session
from planner.profiling.links import measure_links
from planner.protocol import probes

pytestmark = pytest.mark.measures_links


def test_every_direction_is_measured(cluster):
    calls = []
    with Session.open(cluster(2)) as session:
        links = measure_links(session, lambda *call: calls.append(call))
    assert [(link.source, link.target) for link in links] == list(itertools.permutations([None, "w0", "w1"], 2))
    assert all(link.bandwidth_bytes_per_s and link.latency_s and link.cpu_s_per_message for link in links)
    assert [call[1:] for call in calls] == [(done, 6) for done in range(7)]


@pytest.mark.parametrize(
    ("bits_per_s", "latency_s", "burst_bytes", "most_s"),
    [
        (1e6, 0.01, 0, 3),
        (1e7, 0.001, 2**14, 2),
        (1e8, 0.025, 2**14, 2.5),
        (1e9, 1e-4, 2**18, 0.15),
        (1e10, 1e-4, 0, 0.15),
    ],
)
def test_the_fit_recovers_a_modelled_link_in_little_time(monkeypatch, bits_per_s, latency_s, burst_bytes, most_s):
    class Clock:
        wall_s = cpu_s = 0.0
        perf_counter = staticmethod(lambda: Clock.wall_s)
        process_time = staticmethod(lambda: Clock.cpu_s)

    seen = set()

    def exchange(size):
        cold_s = 0.0 if size in seen else 0.01
        seen.add(size)
        Clock.wall_s += 2 * latency_s + max(0, size - burst_bytes) * 8 / bits_per_s + cold_s * (size >= 2**19)
        Clock.cpu_s += 2 * 1e-4 + size * 1e-9
        return Clock.cpu_s

    monkeypatch.setattr(probes, "time", Clock)
    expected = {
        "bandwidth_bytes_per_s": bits_per_s / 8,
        "latency_s": latency_s,
        "cpu_s_per_byte": 1e-9,
        "cpu_s_per_message": 1e-4,
    }
    assert probes.measure(exchange) == pytest.approx(expected, rel=0.02)
    assert Clock.wall_s < most_s + 0.06


def test_links_between_local_workers_are_measured_once(cluster):
    with Session.open(cluster(3)) as session:
        for name in ("w0", "w1"):
            session.workers[name] = session.workers[name].model_copy(update={"local": True})
        links = {(link.source, link.target): link.latency_s for link in measure_links(session)}
    assert links[None, "w0"] == links[None, "w1"] and links["w0", "w1"] == links["w1", "w0"]
    assert len(set(links.values())) == len(links) - 3
