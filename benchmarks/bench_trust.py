"""What a signed release costs: at the start, at a later release, and in a hook call."""

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hotplug

from harness import best_of, duration, plugin_source, report

FILES = 1000
ROUNDS = 7
START = """
import sys, time, hotplug
signers = sys.argv[2] or None
host = hotplug.Host(sys.argv[1], allowed_signers=signers, group=None, control=False)
@host.hookpoint
def value(): ...
began = time.perf_counter()
host.start()
print(time.perf_counter() - began)
assert len(value()) == int(sys.argv[3])
"""


def make_release(folder: Path, count: int, version: int) -> Path:
    folder.mkdir()
    for number in range(count):
        (folder / f"p{number:04}.py").write_text(plugin_source((version, number)))
    sign = [sys.executable, "-m", "hotplug", "sign", "--key", folder.parent / "key", folder]
    subprocess.run(sign, check=True, capture_output=True)
    return folder


def compare(what: str, rounds: list[list[float]], most: float, target: str) -> None:
    """Each round has the time with signers and then the time without, taken back to back."""
    signed, plain = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(one / other for one, other in rounds)
    peer = f"{duration(plain)} unsigned"
    report(what, duration(signed), peer, f"{ratio:.2f}x", target, ratio <= most)


def start_time(folder: Path, signers: str) -> float:
    command = [sys.executable, "-c", START, folder, signers, str(FILES)]
    return float(subprocess.run(command, check=True, capture_output=True).stdout)


def open_host(folder: Path, signers: str | None) -> tuple[hotplug.Host, object]:
    host = hotplug.Host(folder, allowed_signers=signers, group=None, control=False, watch=False)

    @host.hookpoint
    def value(): ...

    return host.start(), value


def swap_times(releases: list[Path], signers: str) -> list[list[float]]:
    links = [releases[0].with_name(name) for name in ("signed", "plain")]
    for link in links:
        link.symlink_to(releases[0])
    hosts = [open_host(*pair) for pair in zip(links, (signers, None), strict=True)]

    def swap(index: int, version: int) -> float:
        (host, value), link = hosts[index], links[index]
        link.unlink()
        link.symlink_to(releases[version])
        began = time.perf_counter()
        host.sync()
        seconds = time.perf_counter() - began
        assert value() == [(version, number) for number in range(FILES)]
        return seconds

    rounds = [[swap(index, turn % 2) for index in (0, 1)] for turn in range(1, ROUNDS + 1)]
    for host, _ in hosts:
        host.stop()
    return rounds


def call_times(folder: Path, signers: str) -> list[float]:
    (first, signed), (second, plain) = open_host(folder, signers), open_host(folder, None)
    with first, second:
        assert len(signed()) == len(plain()) == 5
        return best_of(["signed()", "plain()"], {"signed": signed, "plain": plain}, rounds=100)


def main() -> None:
    if not shutil.which("ssh-keygen"):
        sys.exit("this benchmark needs ssh-keygen")
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", root / "key"]
        subprocess.run(keygen, check=True)
        (root / "signers").write_text("team " + (root / "key.pub").read_text())
        signers = str(root / "signers")
        releases = [make_release(root / f"v{version}", FILES, version) for version in (0, 1)]
        few = make_release(root / "few", 5, 0)
        calls = [call_times(few, signers)]
        compare("a call of 5 signed plugins", calls, 1.05, "the same, within 5%")
        starts = [[start_time(releases[0], each) for each in (signers, "")] for _ in range(ROUNDS)]
        compare(f"start on a signed release of {FILES:,} files", starts, 2, "at most 2x")
        swaps = swap_times(releases, signers)
        compare(f"a new signed release of {FILES:,} files", swaps, 2, "at most 2x")


if __name__ == "__main__":
    main()
