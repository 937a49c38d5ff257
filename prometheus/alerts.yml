# Alert rules for tower-idempotency's `metrics` feature. docs/runbook.md says what to do about each.
#
# `increase` cannot see a counter that has risen before its first scrape, so the rules for money at risk
# also fire for a series that is new and above zero.
groups:
  - name: idempotency-money-at-risk
    rules:
      - alert: IdempotencyDataLost
        expr: >
          increase(idempotency_lost_data_total[15m]) > 0
          or (idempotency_lost_data_total > 0 unless idempotency_lost_data_total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: The store has lost a {{ $labels.what }}, so keys may run twice.
      - alert: IdempotencyOutcomeDropped
        expr: >
          increase(idempotency_dropped_outcomes_total[15m]) > 0
          or (idempotency_dropped_outcomes_total > 0 unless idempotency_dropped_outcomes_total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: An attempt's outcome was not recorded. Check the logged key for a double.
      - alert: IdempotencySignalLate
        expr: >
          increase(idempotency_late_signals_total[15m]) > 0
          or (idempotency_late_signals_total > 0 unless idempotency_late_signals_total offset 15m)
        labels: {severity: critical}
        annotations:
          summary: A signal came after its wait had ended. Money may have been taken for an order that was given up.

  # Every replica reports the same gauges. Keep `for` above your longest quiet period.
  - name: idempotency-needs-a-person
    rules:
      - alert: IdempotencyOutcomeUnknown
        expr: max by (job, namespace) (idempotency_unknown_records) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} operations have an unknown outcome, and their retries are blocked."
      - alert: IdempotencyOperationAbandoned
        expr: max by (job, namespace) (idempotency_abandoned_records) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} operations are half done, and only their clients or you will resume them."
      - alert: IdempotencyBacklogGrowing
        expr: max by (job, namespace) (delta(idempotency_interrupted_records[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Interrupted operations pile up. A step keeps failing, or the finisher cannot keep up.
      - alert: IdempotencyRecordUnreadable
        expr: sum by (job) (increase(idempotency_unreadable_records_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A record is unreadable. A sealing key is missing, or something else writes to the store.

  - name: idempotency-health
    rules:
      - alert: IdempotencyStoreFailing
        expr: sum by (job) (rate(idempotency_store_errors_total[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Calls to the store fail, and new keys get 503. Do not restart the servers, which hold unwritten outcomes.
      - alert: IdempotencyMisconfigured
        expr: sum by (job) (increase(idempotency_rejections_total{code="IDEMPOTENCY_MISCONFIGURED"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Requests are rejected because the layer is set up wrongly. The log has the cause.
      - alert: IdempotencyOverloaded
        expr: sum by (job) (increase(idempotency_rejections_total{code="IDEMPOTENCY_OVERLOADED"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests are rejected at max_operations or max_buffered_bytes.
      - alert: IdempotencyLeasesLost
        expr: sum by (job) (increase(idempotency_lost_leases_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Attempts lose their leases. Handlers block their threads, a process pauses, or the store is cut off.
      - alert: IdempotencyReconcilerFailing
        expr: sum by (job) (increase(idempotency_reconciliations_total{answer="error"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A reconciler keeps failing, so unknown outcomes stay unknown.
