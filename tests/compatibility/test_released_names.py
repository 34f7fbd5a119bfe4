"""The names, parameters and settings of the first release. Later ones may only add to them."""

import inspect
import os
from pathlib import Path

import pytest

import hotplug
import hotplug.ray
import hotplug.testing

NAMES = """
    Attachment Event Frame Host HostStatus HotplugError Instrument PluginStatus Problem Profile
    Recorder Session UsageError around background hookimpl hookpoint keep on_unload pinned span
    start variants while_live
"""
HOOKPOINT = (
    "function=None, /, *, firstresult=False, historic=False, errors=None, name=None, "
    "workload=None, same=None"
)
SIGNATURES = {
    "around": "target, *, errors='raise'",
    "background": "fn=None, /, *, once=False",
    "hookimpl": "function=None, hookwrapper=False, optionalhook=False, tryfirst=False, "
    "trylast=False, specname=None, wrapper=False",
    "hookpoint": HOOKPOINT,
    "keep": "key, factory, *, close=None, per_process=False",
    "on_unload": "fn",
    "pinned": "",
    "span": "name",
    "start": "*folders, **settings",
    "variants": "**values",
    "while_live": "fn",
    "Attachment.cancel": "self",
    "Attachment.detach": "self",
    "Attachment.take": "self, timeout=0, most=None",
    "Attachment.wait": "self, timeout=None",
    "Event": "kind, plugin, generation, time, problem=None, rolled_back=False",
    "Frame": "function, file='', line=0, first_line=0, plugin='', generation=0, kind='python'",
    "Host": "*folders, **settings",
    "Host.add_folder": "self, path",
    "Host.attach": "self, instrument, /, **options",
    "Host.disable": "self, name",
    "Host.enable": "self, name",
    "Host.finish": "self",
    "Host.register_decryptor": "self, suffix, func, key",
    "Host.reload": "self, name=None",
    "Host.rollback": "self, name",
    "Host.start": "self",
    "Host.status": "self",
    "Host.stop": "self",
    "Host.subscribe": "self, callback",
    "Host.sync": "self",
    "Host.tune": "self, hookpoint, inputs, **options",
    "Host.update_key": "self, suffix, key",
    "Host.use_loop": "self, loop",
    "HostStatus.as_json": "self",
    "HostStatus.plugin": "self, name",
    "Instrument.after_fork": "self",
    "Instrument.result": "self",
    "Instrument.start": "self, session",
    "Instrument.stop": "self",
    "Instrument.tick": "self",
    "Problem": "reason, message, file=None, line=None, detail='', install=()",
    "Profile": "mode='wall'",
    "Profile.add": "self, frames, seconds, thread='all threads'",
    "Profile.stacks": "self",
    "Profile.text": "self, frame",
    "Profile.write": "self, folder, formats=('html',)",
    "Recorder": "tolerance=0.01",
    "Recorder.best_configs": "self",
    "Recorder.best_strategies": "self",
    "Recorder.choose": "self, record",
    "Recorder.config_counts": "self",
    "Recorder.record": "self, workload, strategy, config, measurement",
    "Recorder.records": "self",
    "Recorder.summary": "self, detailed=False",
    "Recorder.write": "self, folder, all=False",
    "Session.emit": "self, item",
    "Session.fail": "self, error",
    "Session.finish": "self",
    "Session.guard": "self, function",
    "ray.setup": "",
    "ray.setup_hook": "*folders, **settings",
    "testing.TemporaryHost": "folder, **settings",
    "testing.TemporaryHost.add": "self, path, *, sync=True",
    "testing.TemporaryHost.remove": "self, name, *, sync=True",
    "testing.TemporaryHost.write": "self, name, source, *, sync=True",
}
# Each setting has a value in Python, the same value as text, and what the host makes of it.
SETTINGS = {
    "plugins": (["a", "b"], "a:b", (Path("a"), Path("b"))),
    "app_dir": ("src", "src", Path("src")),
    "name": ("shop", "shop", "shop"),
    "group": ("shop", "shop", "shop"),
    "poll": (True, "1", True),
    "watch": (False, "0", False),
    "require": (["a", "b"], "a,b", ("a", "b")),
    "load_timeout": (5, "5", 5),
    "drain_timeout": (6, "6", 6),
    "verbose": (True, "true", True),
    "control": (False, "false", False),
    "workers": (False, "no", False),
    "adopt": ("pytest", "pytest", "pytest"),
    "tuning_cache": ("won.json", "won.json", Path("won.json")),
    "allowed_signers": ("signers", "signers", Path("signers")),
    "identity": ("key.txt", "key.txt", Path("key.txt")),
    "allow_world_writable": (True, "yes", True),
}


def assert_accepts(function, released):
    """Every call that fitted the released parameters still fits, and means the same."""
    old = list(inspect.signature(eval(f"lambda {released}: None")).parameters.values())
    new = dict(inspect.signature(function).parameters)
    in_order = list(new)
    for place, was in enumerate(old):
        if was.kind in (was.VAR_POSITIONAL, was.VAR_KEYWORD):
            assert was.kind in [each.kind for each in new.values()]
            continue
        name = in_order[place] if was.kind is was.POSITIONAL_ONLY else was.name
        now = new.pop(name)
        assert now.kind is was.kind, name
        assert was.kind is was.KEYWORD_ONLY or in_order.index(name) == place, name
        assert was.default is was.empty or now.default is not now.empty, name
    for added in new.values():
        is_variadic = added.kind in (added.VAR_POSITIONAL, added.VAR_KEYWORD)
        assert is_variadic or added.default is not added.empty, added.name


def missing(value, names):
    return [name for name in names.split() if not hasattr(value, name)]


def absolute(value):
    if isinstance(value, tuple):
        return tuple(map(absolute, value))
    return os.path.abspath(value) if isinstance(value, Path) else value


def test_the_names_are_exported():
    assert set(NAMES.split()) <= set(hotplug.__all__)
    assert not missing(hotplug, f"{NAMES} __version__")
    assert not missing(hotplug.testing, "TemporaryHost hotplug_host")


def test_the_errors_keep_their_bases():
    assert issubclass(hotplug.HotplugError, RuntimeError)
    assert issubclass(hotplug.UsageError, hotplug.HotplugError)
    assert issubclass(hotplug.UsageError, ValueError)


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_parameters_are_kept(name):
    function = hotplug
    for part in name.split("."):
        function = getattr(function, part)
    assert_accepts(function, SIGNATURES[name])


def test_a_host_and_its_reports_keep_their_attributes(host):
    host.write("broken.py", "x = (")
    status = host.status()
    plugin = status.plugin("broken")
    assert_accepts(host.hookpoint, HOOKPOINT)
    assert not missing(host, "name settings is_running events")
    assert not missing(host, "__enter__ __exit__ __aenter__ __aexit__")
    assert not missing(status, "pid name python cpus gpus watcher instruments plugins problems")
    assert not missing(plugin, "name source state generation sha256 hooks unmatched suggestions")
    assert not missing(plugin, "errors lingering problem pending rolled_back")
    assert not missing(plugin, "wraps awaiting uncalled")
    assert not missing(plugin.problem, "reason message file line detail install")
    assert not missing(host.events[-1], "kind plugin generation time problem rolled_back")


def test_instruments_keep_their_attributes(host, probe):
    host.write(
        "own.py",
        """
        import hotplug, probe

        class Own(hotplug.Instrument):
            def start(self, session):
                probe.note(session)

        @hotplug.hookimpl
        def hotplug_instruments():
            return {"own": Own}
        """,
    )
    with host.attach("own", duration=60, count=5) as attachment:
        assert not missing(probe.seen[0], "active deadline")
    assert not missing(attachment, "result name duration is_attached ending dropped __iter__")
    assert not missing(hotplug.Instrument, "duration count interval claims")


def test_a_profile_keeps_its_attributes():
    profile = hotplug.Profile("query")
    profile.add([hotplug.Frame("load")], seconds=0.25)
    [(track, [frame], seconds)] = profile.stacks()
    assert seconds == 0.25
    assert not missing(profile, "seconds duration samples mode notes")
    assert not missing(track, "name pid")
    assert not missing(frame, "function file line first_line plugin generation kind")


def test_a_tuning_keeps_its_options_and_attributes(host):
    @host.hookpoint(firstresult=True, workload=lambda number: "any")
    def double(number):
        return number * 2

    host.write("sum.py", "import hotplug\n@hotplug.hookimpl\ndef double(number): return 2 * number")
    tuning = host.tune(double, [(1,)], tolerance=0.01, timeout=None, max_workloads=64)
    record = tuning.winners["any"]
    assert not missing(tuning, "winners speedups dropped notes recorder as_json")
    assert not missing(record, "workload strategy config measurement")
    assert not missing(record.measurement, "seconds spread rounds")


@pytest.mark.parametrize("way", ["keyword", "variable", "pyproject"])
@pytest.mark.parametrize("name", SETTINGS)
def test_each_setting_can_be_given_in_each_way(name, way, tmp_path, monkeypatch):
    value, text, expected = SETTINGS[name]
    monkeypatch.chdir(tmp_path)
    if way == "variable":
        monkeypatch.setenv(f"HOTPLUG_{name.upper()}", text)
    elif way == "pyproject":
        Path("pyproject.toml").write_text(f"[tool.hotplug]\n{name} = {str([value]).lower()[1:-1]}")
    host = hotplug.Host(**({name: value} if way == "keyword" else {}))
    assert getattr(host.settings, name) == absolute(expected)
