# The alerts that docs/guides/monitoring.md explains. Add this file to `rule_files`, or its groups to a PrometheusRule.
# `promtool test rules prometheus-rules-test.yaml` tests it.
groups:
  - name: longstride
    rules:
      - alert: LongstrideStopped
        expr: max by (run) (longstride_state{state=~"gave up|diverged|error"}) == 1
        for: 10m
        labels: {severity: page}
        annotations: {summary: The run will not go on by itself.}
      - alert: LongstrideSilent  # Set this time to your usual wait in the queue.
        expr: |
          max by (run) (longstride_silent_seconds) > 1800
          and max by (run) (longstride_state{state=~"starting|down|preempted"}) == 1
        labels: {severity: page}
        annotations: {summary: "The job is gone, or cannot start."}
      - alert: LongstrideUnseen  # The supervisor's endpoint goes with its job. A job that was about to end is left out.
        expr: |
          min by (run) (min_over_time(longstride_remaining_seconds[1d])) > 600
          unless max by (run) (max_over_time(longstride_readable[30m])) == 1
        labels: {severity: page}
        annotations: {summary: "An unfinished run has sent no metrics for half an hour. Silence this if you stopped it."}
      - alert: LongstrideStraggler
        expr: max by (run, host) (longstride_straggler) == 1
        for: 30m
        labels: {severity: page}
        annotations: {summary: One host holds up all the others.}
      - alert: LongstrideSavesBehind
        expr: |
          max by (run) (longstride_unsaved_seconds{tier="verified"}) > 2 * max by (run) (longstride_save_interval_seconds)
        for: 10m
        labels: {severity: page}
        annotations: {summary: Over two save intervals of training are not saved.}
      - alert: LongstrideArchiveBehind
        expr: |
          max by (run) (longstride_unsaved_seconds{tier="archived"}) > 2 * max by (run) (longstride_archive_interval_seconds)
        for: 1h
        labels: {severity: page}
        annotations: {summary: Over two archive intervals of training are not archived.}
      - alert: LongstrideUrgentEvent  # The rules above cover the events that are left out.
        expr: |
          max by (run, event) (increase(longstride_events_total{urgent="true", event!~"gave_up|straggler|save_.*|archive_.*"}[1h])) > 0
        labels: {severity: page}
        annotations: {summary: See events.jsonl in the run folder.}
      - alert: LongstrideEvent
        expr: |
          max by (run, event) (increase(longstride_events_total{urgent="false", event!="attempt_failed"}[1h])) > 0
        labels: {severity: ticket}
        annotations: {summary: The run has gone on by itself. See events.jsonl in the run folder.}
      - alert: LongstrideKeepsFailing
        expr: max by (run) (longstride_failures_total) - min by (run) (min_over_time(longstride_failures_total[1h])) > 3
        labels: {severity: ticket}
        annotations: {summary: More than three failures in an hour.}
      - alert: LongstrideUnreadable
        expr: max by (run) (longstride_readable) == 0
        for: 1h
        labels: {severity: ticket}
        annotations: {summary: "The run folder cannot be read, or its job has not started."}
