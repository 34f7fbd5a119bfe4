"""The tutorial, the production checklist and the guide to incidents, followed step by step."""

import re

import pytest

from support.common import ROOT, run, wait_until, write
from support.manual import PATH, block_with, blocks, files

TUTORIAL = ROOT / "docs/tutorial.md"
LIMIT = "limits.max_amount"


def shell(lines, folder, **env):
    return run(lines, command=["bash", "-e", "-c"], cwd=folder, env=PATH | env)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def refuses(served, least, most):
    def latest():
        return int(served.out[-1].split()[1]) if served.out else -1

    wait_until(lambda: least <= latest() <= most, explain=served.explain)


def without_counts(text):
    return re.sub(r"\d+ of \d+", "N of N", text).strip()


@pytest.fixture
def shop(tmp_path):
    write(tmp_path / "shop.py", files(TUTORIAL)["shop.py"].replace("sleep(0.01)", "sleep(0.0005)"))


@pytest.mark.long
def test_the_tutorial(shop, launch, tmp_path):
    first, second = (code for _, code in blocks(TUTORIAL) if code.startswith("# plugins/fraud.py"))
    served = launch("serve", "shop:main")
    refuses(served, 0, 0)
    fraud = write(tmp_path / "plugins/fraud.py", first)
    refuses(served, 1, 25)
    edit(fraud, "900", "500")
    refuses(served, 35, 70)
    write(fraud, fraud.read_text() + "LIMIT = 1 / 0\n")
    served.logs(block_with("tutorial.md", "reload failed").strip())

    write(fraud, second)
    refuses(served, 1, 20)
    limits = write(tmp_path / "plugins/fraud.toml", block_with("tutorial.md", "max_amount = 0"))
    refuses(served, 95, 100)
    assert "rolled back" in shell(block_with("tutorial.md", "hotplug rollback"), tmp_path).stdout
    refuses(served, 1, 20)
    edit(limits, "= 0", "= 900")
    served.end()

    served = launch("serve", "shop:main", "--canary", "10%")
    refuses(served, 1, 25)
    edit(fraud, LIMIT, LIMIT + ' or order["country"] == "XX"')
    served.logs("save a fix")
    assert without_counts(block_with("tutorial.md", "rejected")) in without_counts(served.stderr)
    edit(fraud, 'order["country"]', 'order.get("country")')
    served.logs("is live")
    looked = shell(block_with("tutorial.md", "hotplug trace").replace("-d 5", "-d 0.5"), tmp_path)
    assert "fraud" in looked.stdout and (tmp_path / "profile.html").exists()

    write(tmp_path / "test_fraud.py", files(TUTORIAL)["test_fraud.py"])
    assert "1 passed" in shell("pytest", tmp_path).stdout


@pytest.mark.long
def test_a_deploy_by_the_checklist_and_an_incident(shop, launch, tmp_path):
    def here(text):
        return text.replace("/srv/shop", str(tmp_path)).replace("/var/lib/shop", str(tmp_path))

    def deploy(release, condition):
        source = files(TUTORIAL)["plugins/fraud.py"].replace(LIMIT, condition)
        write(tmp_path / release / "plugins/fraud.py", source)
        script = here(block_with("production.md", "reload --wait"))
        return shell(script, tmp_path, RELEASE=str(tmp_path / release))

    write(tmp_path / "pyproject.toml", here(block_with("production.md", "[tool.hotplug]")))
    assert "no program is running" in deploy("one", "900").stderr
    served = launch("serve", "shop:main")
    refuses(served, 1, 25)
    rejected = deploy("two", '900 or order["country"] == "XX"')
    assert rejected.returncode == 1 and "rejected" in rejected.stdout + rejected.stderr
    assert deploy("three", "-1").returncode == 0
    refuses(served, 100, 100)

    shown = shell(block_with("incidents.md", "hotplug events"), tmp_path).stdout
    assert "fraud: rejected (at line " in shown
    assert shell(block_with("incidents.md", "hotplug rollback"), tmp_path).returncode == 0
    refuses(served, 1, 25)
    served.end()
    served = launch("serve", "shop:main")
    served.logs("still rolled back")
    refuses(served, 1, 25)
