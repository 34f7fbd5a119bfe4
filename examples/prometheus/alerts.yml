# Alerts on what `hotplug metrics --listen` serves. See docs/monitoring.md.
# Test them with: promtool test rules alerts_test.yml
groups:
  - name: hotplug
    rules:
      - alert: HotplugDown
        expr: up{job="hotplug"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The program, or `hotplug metrics --listen`, does not answer.

      - alert: HotplugNotServing
        expr: hotplug_problems{kind=~"required|not-running"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The program is not serving what it needs. Run `hotplug health`.

      - alert: HotplugCallsStuck
        expr: hotplug_problems{kind="stuck"} > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Calls are stuck in {{ $labels.plugin }}. `hotplug status` shows their line."

      - alert: HotplugUpdateNotLive
        expr: sum without (state) (hotplug_plugin_state{state=~"failed|stale|waiting"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "What is on disk for {{ $labels.plugin }} is not live. `hotplug status` says why."

      - alert: HotplugOldCodeHeld
        expr: hotplug_plugin_held > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Old code of {{ $labels.plugin }} may still answer. The log says what holds it."

      # This one needs a program that runs with --metrics.
      - alert: HotplugCallsRaising
        expr: rate(hotplug_call_errors_total[5m]) / rate(hotplug_calls_total[5m]) > 0.1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.plugin }} raises on over 10% of the calls of {{ $labels.hook }}."

      # A job that keeps starting again is dead only in its pauses, so this looks back.
      - alert: HotplugJobDead
        expr: max_over_time(hotplug_problems{kind="dead-job"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A job of {{ $labels.plugin }} has died. `hotplug status` names it."

      - alert: HotplugHostInTrouble
        expr: sum without (kind, plugin) (hotplug_problems{kind=~"host|disagreement|unanswered"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A folder is refused, or workers disagree, die or hang. Run `hotplug health`.
