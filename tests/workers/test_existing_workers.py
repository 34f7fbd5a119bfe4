"""`around` and `--adopt` in worker processes, and under the other commands."""

import json

import pytest

from support.adoption import impl
from support.common import (
    run,
    wait_until,
    write,
)

WORKERS = """
    import multiprocessing, os, sys, time
    import pluggy

    class Specs:
        @pluggy.HookspecMarker("shop")
        def label(self, item): ...

    manager = pluggy.PluginManager("shop")
    manager.add_hookspecs(Specs)

    def name():
        return "own"

    def work():
        while True:
            print("worker", manager.hook.label(item=0), name(), flush=True)
            time.sleep(0.02)

    def main():
        worker = multiprocessing.get_context(sys.argv[1]).Process(target=work, daemon=True)
        worker.start()
        worker.join()

    if __name__ == "__main__":
        main()
"""


@pytest.mark.long
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
@pytest.mark.parametrize("target", ["app:main", "app.py"])
def test_workers_follow_each_save(tmp_path, launch, method, target):
    def save(number):
        wrapper = f"hotplug.around('app:name')(lambda call: call() + '{number}')\n"
        write(tmp_path / "plugins/a.py", impl(number).replace(", probe", "") + wrapper)

    write(tmp_path / "app.py", WORKERS)
    save(1)
    app = launch("serve", "--adopt", "shop", target, "--", method)
    app.prints("worker [1] own1")
    assert app.out[0] == "worker [1] own1"
    save(2)
    app.prints("worker [2] own2")
    (tmp_path / "plugins/a.py").unlink()
    app.prints("worker [] own")


@pytest.mark.long
def test_check_top_profile_and_trace_cover_both(tmp_path, launch):
    def hotplug_says(*arguments):
        return run(*arguments, cwd=tmp_path)

    def save(hook, target):
        wrapper = f"hotplug.around('app:{target}')(lambda call: call() + '!')\n"
        source = impl("sum(range(500_000)) and 1", hook).replace(", probe", "")
        write(tmp_path / "plugins/busy.py", source + wrapper)

    write(tmp_path / "app.py", WORKERS)
    for hook, target, advice in [
        ("lable(item)", "name", "did you mean 'label'?"),
        ("label(itme)", "name", "did you mean 'item'?"),
        ("label(item)", "nmae", "did you mean 'app:name'?"),
        ("label(item)", "name", ""),
    ]:
        save(hook, target)
        checked = hotplug_says("check", "--adopt", "shop", "app:work")
        assert checked.returncode == bool(advice)
        assert advice in checked.stdout + checked.stderr

    app = launch("serve", "--adopt", "shop", "app:work")
    app.prints("worker [1] own!")
    snapshot = json.loads(hotplug_says("top", "-d", 1, "--json").stdout.splitlines()[0])
    rows = {(row["hook"], row["plugin"]) for row in snapshot["hooks"] if row["calls"]}
    assert rows == {("label", "busy"), ("app:name", "busy")}
    assert "busy generation 1" in hotplug_says("profile", "-d", 1).stdout
    assert "app:name" in hotplug_says("trace", "app:name", "-n", 1).stdout
    printed = len(app.out)
    wait_until(lambda: len(app.out) > printed + 2)
    assert set(app.out) == {"worker [1] own!"}
