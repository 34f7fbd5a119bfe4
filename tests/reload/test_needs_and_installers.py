"""A plugin's dependencies, against what real installers leave on disk and what is in memory."""

import os
import shlex
import subprocess
import sys
import sysconfig

import pytest

from hotplug.testing import TemporaryHost

from support.common import answering, plugin, run, write
from support.installs import Scratch


@pytest.fixture
def env(tmp_path, launch):
    return Scratch(tmp_path, launch)


def block(*lines):
    return "".join(f"# {line}\n" for line in ("/// script", *lines, "///"))


def add_plugin(env, requirement, module="acme", *lines):
    source = answering("V", f"from {module} import V")
    write(env.folder / "plugins/p.py", block(f"dependencies = [{requirement!r}]", *lines) + source)
    return env.plugins()["p"]


def release(env, number, path="acme.py", **options):
    return env.wheel({path: f"V = {number}"}, number, points="", **options)


@pytest.mark.parametrize(
    ("path", "module"),
    [("acme/__init__.py", "acme"), ("space/acme/__init__.py", "space.acme"), ("ns/a.py", "ns.a")],
)
def test_an_upgrade_before_the_plugin_arrives(env, path, module):
    env.tool("uv", "install", release(env, 1, path))
    served = env.serve("--no-watch")
    env.ask(f"__import__({module!r}) and None")
    env.tool("uv", "install", release(env, 2, path))
    problem = add_plugin(env, "acme>=2", module)["problem"]
    assert problem["reason"] == "restart-needed"
    assert "the program has imported 1" in problem["message"]
    assert add_plugin(env, "acme>=1", module)["state"] == "live"
    served.prints("[1]")


def test_an_upgrade_of_what_is_not_imported_needs_no_restart(env):
    env.tool("uv", "install", release(env, 1, "space/acme.py"))
    served = env.serve()
    env.ask("__import__('space') and None")
    env.tool("uv", "install", release(env, 2, "space/acme.py"))
    add_plugin(env, "acme>=2", "space.acme")
    served.prints("[2]")
    assert add_plugin(env, "acme>1", "space.acme")["state"] == "live"


def test_an_upgrade_of_a_dependency_s_dependency(env):
    env.tool("uv", "install", release(env, 1))
    env.serve()
    env.ask("__import__('acme') and None")
    env.tool("uv", "install", release(env, 2), release(env, 1, "outer.py", name="outer"))
    with (env.site / "outer-1.dist-info/METADATA").open("a") as metadata:
        metadata.write("Requires-Dist: acme>=2\n")
    problem = add_plugin(env, "outer", "outer")["problem"]
    assert "needs outer, which needs acme>=2, and the program has imported 1" in problem["message"]


@pytest.mark.process
@pytest.mark.skipif(sys.platform != "linux", reason="needs the time at which a process began")
def test_an_upgrade_before_the_host_starts(env):
    env.install({"acme.py": "__version__ = '1'"}, points="")
    write(env.folder / "plugins/p.py", block('dependencies = ["acme>=2"]'))
    program = """if True:
        import acme, hotplug, os, sys
        [old] = [name for name in os.listdir(sys.argv[1]) if name.startswith("acme-")]
        os.rename(f"{sys.argv[1]}/{old}", new := f"{sys.argv[1]}/acme-2.dist-info")
        open(f"{new}/METADATA", "w").write("Name: acme\\nVersion: 2")
        print(hotplug.start().status().plugins[0].problem.reason)
    """
    done = run("-c", program, env.site, command=[env.python], cwd=env.folder)
    assert done.stdout == "restart-needed\n", done.stderr


def hotplug_install(env):
    options = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    done = run("install", "p", cwd=env.folder, env=options)
    assert done.returncode == 0, done.stderr


@pytest.mark.long
def test_a_url_is_met_only_by_what_came_from_it(env):
    other = release(env, 1).rename(env.folder / "plugins" / "acme-1-py3-none-any.whl")
    env.tool("uv", "install", other)
    wanted = env.wheel({"acme.py": "V = 'wanted'"}, points="")
    served = env.serve()
    status = add_plugin(env, f"acme @ {wanted.as_uri()}")
    assert status["state"] == "waiting"
    assert "acme 1 is from elsewhere" in status["problem"]["message"]
    hotplug_install(env)
    served.prints("['wanted']")
    env.tool("uv", "install", "--reinstall", other)
    assert add_plugin(env, f"acme @ {other.as_uri()}")["problem"]["reason"] == "restart-needed"


@pytest.mark.long
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_a_git_url_is_met_by_its_revision(env, tool):
    source = env.folder / "source"
    write(source / "lib/acme.py", "V = 1")
    backend = '[build-system]\nrequires = []\nbuild-backend = "hatchling.build"'
    write(source / "lib/pyproject.toml", f'[project]\nname = "acme"\nversion = "1"\n{backend}')
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in ("init", "add .", "commit --message All", "tag v1"):
        subprocess.run([*git, *step.split()], cwd=source, check=True, capture_output=True)
    url = f"acme @ git+file://localhost{source}@%s#subdirectory=lib"
    env.tool(tool, "install", url % "v1")
    env.serve()
    assert add_plugin(env, url % "v2")["state"] == "waiting"
    assert add_plugin(env, url % "v1")["state"] == "live"


@pytest.mark.long
def test_install_takes_a_package_from_its_source(env):
    served, wheel = env.serve(), release(env, 1)
    add_plugin(env, "acme>=1", "acme", "[tool.uv.sources]", f'acme.path = "../{wheel.name}"')
    hotplug_install(env)
    served.prints("[1]")


def test_the_command_for_a_private_index_works(env, monkeypatch):
    wheel = release(env, 1)
    write(env.folder / "index/acme/index.html", f'<a href="{wheel.as_uri()}">{wheel.name}</a>')
    url = (env.folder / "index").as_uri()
    index = ["[[tool.uv.index]]", 'name = "ours"', f"url = {url!r}", "explicit = true"]
    served = env.serve()
    add_plugin(env, "acme", "acme", "[tool.uv.sources]", 'acme.index = "ours"', *index)
    refused = run("install", "p", cwd=env.folder)
    assert refused.returncode == 1
    command = shlex.split(refused.stderr.partition("install with: ")[2])
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    subprocess.run([*command, "--offline", "--no-cache"], check=True, capture_output=True)
    served.prints("[1]")
    assert (env.site / "outer.pth").exists()


def problem_with(host, *lines):
    host.write("p.py", block('dependencies = ["In_House[fast]>=1"]', *lines))
    return plugin(host, "p").problem


@pytest.mark.parametrize(
    ("source", "argument"),
    [
        ('{ path = "/a b" }', "In_House[fast] @ file:///a%20b"),
        ('{ path = "/lib", editable = true }', "--editable=/lib[fast]"),
        ('{ url = "https://example.com/a.whl" }', "In_House[fast] @ https://example.com/a.whl"),
        (
            '{ git = "ssh://git@example.com/a", tag = "v1", subdirectory = "b" }',
            "In_House[fast] @ git+ssh://git@example.com/a@v1#subdirectory=b",
        ),
        (
            """[{ path = "/a", marker = "os_name == 'amiga'" }, { path = "/b" }]""",
            "In_House[fast] @ file:///b",
        ),
    ],
)
def test_a_source_is_written_into_the_install_command(host, source, argument):
    problem = problem_with(host, "[tool.uv.sources]", f"in-house = {source}")
    assert shlex.split(problem.message.splitlines()[-1])[-1] == argument
    assert list(problem.install) == [argument]


def test_a_source_is_passed_for_a_package_that_another_may_need(host):
    problem = problem_with(host, "[tool.uv.sources]", 'inner.path = "/inner"')
    assert list(problem.install) == ["In_House[fast]>=1", "inner @ file:///inner"]


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        (["[tool.uv.sources]", 'in-house.index = "ours"'], "from the index 'ours'"),
        (["[tool.uv.sources]", "in-house.workspace = true"], "from its workspace"),
        (["[tool.uv.sources]", "in-house = 1"], "that is not valid"),
        (["[tool.uv]", "sources = 1"], "not a table"),
        (["[[tool.uv.index]]", 'url = "https://example.com/simple"'], "an index of its own"),
    ],
)
def test_a_source_that_only_uv_can_follow_is_left_to_it(host, lines, reason):
    problem = problem_with(host, *lines)
    assert not problem.install
    assert reason in problem.message
    assert "pip install" not in problem.message


def test_the_project_s_sources_count_too(host):
    project = host.folder.parent / "pyproject.toml"
    write(project, '[tool.uv.sources]\nin-house.path = "lib"')
    expected = f"In_House[fast] @ {project.with_name('lib').as_uri()}"
    assert list(problem_with(host).install) == [expected]
    write(project, "[tool.uv.sources]\nin-house.workspace = true")
    assert not problem_with(host, "").install


def test_a_workspace_s_sources_count_for_its_members(tmp_path):
    root = '[tool.uv.workspace]\nmembers = ["shop"]\n[tool.uv.sources]\nin-house.path = "lib"'
    write(tmp_path / "pyproject.toml", root)
    write(tmp_path / "shop/pyproject.toml", '[project]\nname = "shop"')
    with TemporaryHost(tmp_path / "shop/plugins") as host:
        expected = f"In_House[fast] @ {(tmp_path / 'lib').as_uri()}"
        assert list(problem_with(host).install) == [expected]
