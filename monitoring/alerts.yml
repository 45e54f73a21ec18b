# Prometheus alert rules for tower-sluice. docs/troubleshooting.md says what to do about each.
groups:
  - name: tower-sluice
    rules:
      - alert: SluiceLimitCollapsed
        expr: adaptive_concurrency_current_limit <= 1 and adaptive_concurrency_queue_depth > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.name }} sends one request at a time while others wait"

      - alert: SluiceLimitRefusing
        expr: >-
          sum by (name) (rate(adaptive_concurrency_rejected_total[5m]))
          > 0.05 * sum by (name) (rate(adaptive_concurrency_released_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The limit {{ $labels.name }} refuses more than 1 request for every 20 that it sends"

      - alert: SluiceLimitExceeded
        expr: >-
          sum by (name) (rate(adaptive_concurrency_over_limit_total[5m]))
          > 0.01 * sum by (name) (rate(adaptive_concurrency_released_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "More than 1 request in 100 goes over the limit {{ $labels.name }}"

      - alert: SluiceBucketRefusing
        expr: >-
          sum by (name) (rate(leaky_bucket_rejected_total[5m]))
          > 0.05 * sum by (name) (rate(leaky_bucket_released_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The bucket {{ $labels.name }} refuses more than 1 request for every 20 that it sends"

      - alert: SluiceBucketExceeded
        expr: >-
          sum by (name) (rate(leaky_bucket_over_limit_total[5m]))
          > 0.01 * sum by (name) (rate(leaky_bucket_released_total[5m]))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "More than 1 request in 100 goes over the rate of {{ $labels.name }}"

      # The names with _ratio are those of the exporter's recommended naming. They are percentages too.
      - alert: SluiceQuotaLow
        expr: >-
          sum by (name) (rate(leaky_bucket_quota_left_sum[5m]) or rate(leaky_bucket_quota_left_ratio_sum[5m]))
          / sum by (name) (rate(leaky_bucket_quota_left_count[5m]) or rate(leaky_bucket_quota_left_ratio_count[5m]))
          < 5
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Less than 5% is left of the quota that {{ $labels.name }} follows"

      - alert: SluiceDebtsCapped
        expr: sum by (name) (rate(leaky_bucket_debts_capped_total[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The bucket {{ $labels.name }} keeps forgiving costs that are settled far above their estimates"

      - alert: SluiceWarmupUnhealthy
        expr: warmup_unhealthy == 1 unless warmup_rolled_back == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The dedicated backend of {{ $labels.name }}{{ with $labels.sluice_member }}/{{ . }}{{ end }} keeps failing"

      - alert: SluiceWarmupWorseThanShared
        expr: warmup_worse_than_shared == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "The rollout {{ $labels.name }}{{ with $labels.sluice_member }}/{{ . }}{{ end }} is held, as dedicated looks worse than shared"

      - alert: SluiceWarmupRolledBack
        expr: warmup_rolled_back == 1
        labels: { severity: critical }
        annotations:
          summary: "The rollout {{ $labels.name }}{{ with $labels.sluice_member }}/{{ . }}{{ end }} was rolled back, and stays on shared until it is restarted"

      - alert: SluiceWarmupSteppedBack
        expr: warmup_stage < max_over_time(warmup_stage[1h])
        labels: { severity: warning }
        annotations:
          summary: "The warm-up {{ $labels.name }}{{ with $labels.sluice_member }}/{{ . }}{{ end }} went back to stage {{ $value }}"

      - alert: SluiceWarmupStoreFailing
        expr: rate(warmup_store_errors_total[5m]) > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "The store of {{ $labels.name }} fails, so all traffic goes to shared"

      - alert: SluiceFleetBucketDown
        expr: sluice_redis_bucket_up == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "The bucket {{ $labels.name }} gets no leases, so it refuses or runs at its fallback rate"
