"""The metrics and the alert rules, as the real `promtool` and Prometheus take them."""

import http.client
import json
import os
import re
import shutil
import signal
import sys
from urllib.parse import urlencode

import pytest

from support.common import ROOT, answering, declare_greet, free_port, run, wait_until, write
from support.manual import block_with
from support.monitoring import samples
from support.operating import HOOKS, command, hosts
from support.plugins import impl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("promtool"), reason="needs Debian's prometheus"),
]
RULES = ROOT / "examples/prometheus"
WEB = (
    HOOKS
    + """
{start}
def app(environ, respond):
    respond("200 OK", [])
    return [repr(greet(environ["PATH_INFO"])).encode()]
"""
)


def promtool(*arguments, **options):
    done = run(*arguments, cwd=RULES, command=["promtool"], **options)
    assert done.returncode == 0, done.stdout + done.stderr


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.read().decode() if reply.status == 200 else ""
    except ConnectionError:
        return ""
    finally:
        connection.close()


def test_the_alert_rules():
    promtool("test", "rules", "alerts_test.yml")
    alerts = re.findall(r"alert: (\w+)", (RULES / "alerts.yml").read_text())
    assert set(re.findall(r"alertname: (\w+)", (RULES / "alerts_test.yml").read_text())) == {
        *alerts
    }


def test_promtool_accepts_the_output_and_it_has_what_the_rules_use(make_host):
    host, name = make_host(metrics=True).start(), 'a"} 1\n# \\ é'
    greet = declare_greet(host, name=name)
    host.write("a.py", impl("def greet(): 1 / 0", f"specname={name!r}"))
    host.write("b.py", "def broken(:")
    greet()
    text, rules = command("metrics").stdout, (RULES / "alerts.yml").read_text()
    promtool("check", "metrics", input=text)
    assert set(re.findall(r"hotplug_\w+", rules)) <= {key[0] for key in samples(text)}
    for kinds in re.findall(r'kind=~?"(.*?)"', rules):
        assert all(f'kind="{kind}"' in text for kind in kinds.split("|"))


def start_prometheus(launch, folder, target):
    """Return a function that asks it a query."""
    config = block_with("monitoring.md", "scrape_configs").replace("9464", str(target))
    write(folder / "prometheus.yml", config + "global: {scrape_interval: 500ms}")
    shutil.copy(RULES / "alerts.yml", folder)
    port = free_port()
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    launch(*options, f"--web.listen-address=127.0.0.1:{port}", command=["prometheus"], cwd=folder)

    def query(expression):
        reply = get(port, "/api/v1/query?" + urlencode({"query": expression}))
        return json.loads(reply)["data"]["result"] if reply else []

    return query


@pytest.mark.parametrize("own_hosts", [False, True])
def test_no_counter_falls_through_reloads_and_recycled_workers(launch, tmp_path, own_hosts):
    def save(number):
        write(tmp_path / "plugins/a.py", answering(f"{number} // (name != '/bad')"))

    def scraped(metric):
        return [float(each["value"][1]) for each in query(f'{metric}{{plugin="a"}}')]

    save(0)
    write(tmp_path / "web.py", WEB.format(start="hotplug.start(metrics=True)" * own_hosts))
    port, metrics_port = free_port(), free_port()
    line = f"web:app -w 2 --max-requests 8 --no-control-socket -b 127.0.0.1:{port}".split()
    if own_hosts:
        server = launch("-m", "gunicorn", *line, command=[sys.executable])
    else:
        server = launch("serve", "--metrics", "-m", "gunicorn", "--", *line)
    launch("metrics", "--listen", f"127.0.0.1:{metrics_port}")
    query = start_prometheus(launch, tmp_path / "prometheus", metrics_port)
    wait_until(lambda: get(port, "/"), 60, server.explain)
    calls = 1
    for number in range(1, 5):
        save(number)
        for path in ["/"] * 9 + ["/bad"]:
            wait_until(lambda path=path: get(port, path), 60, server.explain)
            calls += 1
        wait_until(lambda n=calls: scraped("hotplug_calls_total") == [n], 60, lambda: query("up"))
        if number == 2:
            os.kill(wait_until(lambda: hosts()[1:])[-1]["pid"], signal.SIGKILL)
    assert scraped("hotplug_call_errors_total") == [4]
    assert server.stderr.count("Booting worker") > 4
    counters = query('{__name__=~"hotplug_.*_(total|bucket|count|sum)"}[10m]')
    assert len(counters) > 20
    for each in counters:
        values = [float(value) for _, value in each["values"]]
        assert len(values) > 3 and values == sorted(values), each
