"""Random edits and commands. Whatever they have led to, a restart changes nothing that serves."""

import contextlib
import random

import pytest

from hotplug import HotplugError

from support.common import answering, states
from support.restarts import BROKEN, history
from support.trials import answers

FILES = ["a.py", "b.py", "c.py", "_shared.py", "words.txt"]
SEEDS = [16, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8))]
READ = "import hotplug\nN = int(hotplug.read_text('words.txt'))"


def source(file, number):
    return {
        "a.py": answering(f"('a', {number}, _shared.N)", "import _shared"),
        "b.py": answering(f"('b', {number}, _shared.N)", "import _shared"),
        "c.py": answering(f"('c', {number}, N)", READ),
        "_shared.py": f"N = {number}",
        "words.txt": f"{number}",
    }[file]


def seen_by_users(program, ignored):
    plugins = [each for each in program.host.status().plugins if each.name not in ignored]
    fields = [(p.name, p.state, p.rolled_back, bool(p.trial)) for p in plugins]
    sources = {p.name: [row["sha256"] for row in history(p.name)] for p in plugins}
    found = answers(lambda: [each for each in program.greet() if each[0] not in ignored])
    return found, fields, sources


def act(host, chance, actions):
    file, name, number = chance.choice(FILES), chance.choice("abc"), chance.randrange(4)
    action = chance.choice(["save"] * 4 + ["break", "rollback", "rollback", *actions])
    print(action, file if action in ("save", "break") else name, number)
    if action in ("save", "break"):
        host.write(file, source(file, number) if action == "save" else BROKEN)
    else:
        with contextlib.suppress(HotplugError):
            getattr(host, action)(name)


@pytest.mark.parametrize("canary", [0, 0.5])
@pytest.mark.parametrize("seed", SEEDS)
def test_a_restart_changes_nothing(program, seed, canary):
    chance, settings = random.Random(seed), {"canary": canary, "auto_promote": False}
    actions = ["disable", "enable", "enable", "reload"] + ["promote"] * 3 * bool(canary)
    program.start({file: source(file, 0) for file in FILES}, **settings)
    for _ in range(8):
        for _ in range(chance.randint(1, 4)):
            act(program.host, chance, actions)
        program.host.sync()
        # A plugin that was enabled on a broken or untried file gets its last good source back.
        idle = {name for name, it in states(program.host).items() if it in ("failed", "trial")}
        before = seen_by_users(program, idle)
        print("restart")
        program.start(**settings).sync()
        assert seen_by_users(program, idle) == before
