"""Changes that pass a slow one."""

import threading

from support.common import declare_greet, hammering, saying, states, stays, wait_until

GATED = "import probe\nprobe.note({0!r})\nprobe.gates[{0!r}].wait(60)"


def test_a_change_never_takes_half_of_a_later_one_that_has_to_wait(make_host, probe):
    def look(until):
        syncs.append(threading.Thread(target=host.sync))
        syncs[-1].start()
        wait_until(until)

    host, syncs = make_host(watch=False).start(), []
    greet, disk = declare_greet(host), host._engine.state.disk
    mover = host.write("first.py", saying("here"))
    probe.gates = {"slow": threading.Event(), "slower": threading.Event()}
    with hammering(greet) as seen:
        for name in probe.gates:
            host.write(f"{name}.py", GATED.format(name), sync=False)
            look(until=lambda name=name: name in probe.seen)
        for name, new in (("slow", "second"), ("slower", "third")):
            mover = mover.rename(mover.with_stem(new))
            host.write(f"{name}.py", "quick = True", sync=False)
            look(until=lambda new=new: new in disk)
        probe.gates["slow"].set()
        stays(lambda: greet() == ["here"])
        probe.gates["slower"].set()
        for sync in syncs:
            sync.join()
    assert seen == {"['here']"}
    assert states(host) == {"slow": "live", "slower": "live", "third": "live"}
