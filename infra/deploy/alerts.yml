groups:
  - name: resledger
    rules:
      - alert: ResledgerSourceSilent
        expr: min by (job) (resledger_last_event_age_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The newest event is {{ $value | humanizeDuration }} old, so no drift can be found. Check the bridge.
      - alert: ResledgerWorkersSilent
        expr: >-
          sum by (job) (resledger_silent_workers) > 0
          and min by (job) (resledger_last_event_age_seconds) < 120
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Reports have stopped for {{ $value }} workers, and go on for others. Run resledger audit.
      - alert: ResledgerFinding
        # Lost and adopted jobs are routine, and a long freeze has a rule of its own.
        expr: sum by (job, kind) (resledger_findings{kind!~"jobs-lost|jobs-adopted|long-freeze"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Run resledger findings --kind {{ $labels.kind }}, which lists {{ $value }}.
      - alert: ResledgerDrift
        expr: sum(resledger_open_episodes) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A scheduler's figures differ from the ledger's. Run resledger audit.
      - alert: ResledgerLongFreeze
        expr: max(resledger_longest_freeze_seconds) > 3600
        labels: {severity: warning}
        annotations:
          summary: A cluster worker has been RECONCILING or UNAVAIL for over an hour.
      - alert: ResledgerNotReady
        expr: resledger_ready == 0 or absent(resledger_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Stream worker {{ $labels.instance }} cannot answer queries.
      - alert: ResledgerLagging
        expr: sum(resledger_lag_records) > 100000
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The stream workers are behind the log. Start more of them.
      - alert: ResledgerRejecting
        expr: sum(increase(resledger_events_total{outcome=~"rejected-.*"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A producer sends records that are not valid events. Run resledger rejected.
      - alert: ResledgerRebuildCorrected
        expr: sum(increase(resledger_rebuild_corrections_total[1h])) > 0
        labels: {severity: critical}
        annotations:
          summary: The rebuild corrected the live fold, which is a fault in resledger itself.
      - alert: ResledgerCheckpointOld
        expr: resledger_checkpoint_age_seconds > 1800
        labels: {severity: warning}
        annotations:
          summary: Stream worker {{ $labels.instance }} is not saving checkpoints.
