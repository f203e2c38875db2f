# Prometheus rules for one deployment of quantd. See docs/operations.md.
groups:
  - name: quantd
    rules:
      # A replica that is down has no series, and the sum of no series is not 0.
      - alert: QuantdDown
        expr: (sum(quantd_ready) or vector(0)) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No replica of quantd is ready
          description: Suspect the database. By default, clients give up after 2 minutes.

      # An update takes one replica at a time, for a few minutes.
      - alert: QuantdTooFewReplicas
        expr: (sum(quantd_ready) or vector(0)) < 2
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Fewer than two replicas of quantd are ready
          description: No replica is left to take over from one that fails.

      - alert: QuantdFault
        expr: increase(quantd_calls_total{code=~"INTERNAL|DATA_LOSS|UNKNOWN"}[5m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.method }} ended with {{ $labels.code }} on {{ $labels.instance }}"
          description: The log's "call" events have the message.

      - alert: QuantdClientsRetry
        expr: sum(rate(quantd_calls_total{code="UNAVAILABLE"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls to quantd keep ending with UNAVAILABLE
          description: The replicas are overloaded, or have trouble with the database.

      - alert: QuantdCallsWait
        expr: quantd_waiting_calls > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} calls wait for memory on {{ $labels.instance }}"
          description: Raise --memory-budget, or add replicas.

      - alert: QuantdSlowCommits
        expr: histogram_quantile(0.9, sum by (le) (rate(quantd_commit_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of commits take over {{ $value | humanizeDuration }}
          description: Commits queue for the database. Lengthen the writers' flush_interval.

      - alert: QuantdConnectionsNearLimit
        expr: quantd_connections / quantd_max_connections > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at {{ $value | humanizePercentage }} of its connections"
          description: Raise the limit, or add replicas.

      - alert: QuantdLogLinesDropped
        expr: increase(quantd_log_lines_dropped_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops lines of its log"
          description: Whatever reads its standard error is too slow, or has stopped.
