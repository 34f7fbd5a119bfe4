# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
tests:
  - name: a restart is no outage
    interval: 1m
    input_series:
      - series: 'up{job="hotplug"}'
        values: 1 0 1 0 0 0
    alert_rule_test:
      - {alertname: HotplugDown, eval_time: 3m, exp_alerts: []}
      - alertname: HotplugDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: hotplug}
            exp_annotations:
              summary: The program, or `hotplug metrics --listen`, does not answer.

  - name: a required hook point loses its answer
    interval: 1m
    input_series:
      - series: 'hotplug_problems{kind="required"}'
        values: 0 0 1 1
    alert_rule_test:
      - {alertname: HotplugNotServing, eval_time: 1m, exp_alerts: []}
      - alertname: HotplugNotServing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, kind: required}
            exp_annotations:
              summary: The program is not serving what it needs. Run `hotplug health`.

  - name: the program answers commands, and has crashed or has no workers
    interval: 1m
    input_series:
      - series: 'hotplug_problems{kind="not-running"}'
        values: 0 0 1 1
    alert_rule_test:
      - alertname: HotplugNotServing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, kind: not-running}
            exp_annotations:
              summary: The program is not serving what it needs. Run `hotplug health`.

  - name: one slow call passes, and calls that stay stuck do not
    interval: 1m
    input_series:
      - series: 'hotplug_problems{kind="stuck", plugin="rates"}'
        values: 1 stale 1 1
    alert_rule_test:
      - {alertname: HotplugCallsStuck, eval_time: 2m, exp_alerts: []}
      - alertname: HotplugCallsStuck
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, kind: stuck, plugin: rates}
            exp_annotations:
              summary: Calls are stuck in rates. `hotplug status` shows their line.

  - name: a broken save that is not mended, although a restart changes its state
    interval: 1m
    input_series:
      - series: 'hotplug_plugin_state{plugin="fraud", state="stale"}'
        values: 0 4 4 4 0 0 0
      - series: 'hotplug_plugin_state{plugin="fraud", state="failed"}'
        values: 0 0 0 0 4 4 4
      - series: 'hotplug_plugin_state{plugin="sale", state="disabled"}'
        values: 4x6
    alert_rule_test:
      - {alertname: HotplugUpdateNotLive, eval_time: 5m, exp_alerts: []}
      - alertname: HotplugUpdateNotLive
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, plugin: fraud}
            exp_annotations:
              summary: What is on disk for fraud is not live. `hotplug status` says why.

  - name: 30% of calls raise, and 5% is tolerated
    interval: 1m
    input_series:
      - series: 'hotplug_calls_total{plugin="fraud", hook="check"}'
        values: 0+100x10
      - series: 'hotplug_call_errors_total{plugin="fraud", hook="check"}'
        values: 0+30x10
      - series: 'hotplug_calls_total{plugin="sale", hook="check"}'
        values: 0+100x10
      - series: 'hotplug_call_errors_total{plugin="sale", hook="check"}'
        values: 0+5x10
    alert_rule_test:
      - {alertname: HotplugCallsRaising, eval_time: 2m, exp_alerts: []}
      - alertname: HotplugCallsRaising
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, plugin: fraud, hook: check}
            exp_annotations:
              summary: fraud raises on over 10% of the calls of check.

  - name: a job keeps dying and starting again
    interval: 1m
    input_series:
      - series: 'hotplug_problems{kind="dead-job", plugin="rates"}'
        values: 1 stale 1 stale 1 stale 1
    alert_rule_test:
      - {alertname: HotplugJobDead, eval_time: 4m, exp_alerts: []}
      - alertname: HotplugJobDead
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, kind: dead-job, plugin: rates}
            exp_annotations:
              summary: A job of rates has died. `hotplug status` names it.

  - name: workers stay in disagreement
    interval: 1m
    input_series:
      - series: 'hotplug_problems{kind="disagreement", plugin="fraud"}'
        values: 1x6
    alert_rule_test:
      - {alertname: HotplugHostInTrouble, eval_time: 4m, exp_alerts: []}
      - alertname: HotplugHostInTrouble
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A folder is refused, or workers disagree, die or hang. Run `hotplug health`.

  - name: a route keeps an old generation
    interval: 1m
    input_series:
      - series: 'hotplug_plugin_held{plugin="shop"}'
        values: 0 1x6
    alert_rule_test:
      - {alertname: HotplugOldCodeHeld, eval_time: 5m, exp_alerts: []}
      - alertname: HotplugOldCodeHeld
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, plugin: shop}
            exp_annotations:
              summary: Old code of shop may still answer. The log says what holds it.
