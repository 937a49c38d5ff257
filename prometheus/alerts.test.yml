# promtool test rules prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: the first loss of data fires at once, and the alert ends
    interval: 1m
    input_series:
      - {series: 'idempotency_lost_data_total{what="record"}', values: 0x20 1x30}
    alert_rule_test:
      - {eval_time: 20m, alertname: IdempotencyDataLost, exp_alerts: []}
      - eval_time: 21m
        alertname: IdempotencyDataLost
        exp_alerts:
          - exp_labels: {severity: critical, what: record}
            exp_annotations: {summary: "The store has lost a record, so keys may run twice."}
      - {eval_time: 40m, alertname: IdempotencyDataLost, exp_alerts: []}

  - name: so does a loss before the process was first scraped
    interval: 1m
    input_series:
      - {series: 'idempotency_lost_data_total{what="marker"}', values: _x20 1x10}
    alert_rule_test:
      - eval_time: 21m
        alertname: IdempotencyDataLost
        exp_alerts:
          - exp_labels: {severity: critical, what: marker}
            exp_annotations: {summary: "The store has lost a marker, so keys may run twice."}

  - name: an unknown outcome fires once for all replicas, unless a reconciler settles it in time
    interval: 1m
    input_series:
      - {series: 'idempotency_unknown_records{job="pay", namespace="live", instance="a"}', values: 2x5 0x5 3x20}
      - {series: 'idempotency_unknown_records{job="pay", namespace="live", instance="b"}', values: 2x5 0x5 3x20}
    alert_rule_test:
      - {eval_time: 20m, alertname: IdempotencyOutcomeUnknown, exp_alerts: []}
      - eval_time: 28m
        alertname: IdempotencyOutcomeUnknown
        exp_alerts:
          - exp_labels: {severity: warning, job: pay, namespace: live}
            exp_annotations: {summary: "3 operations have an unknown outcome, and their retries are blocked."}
