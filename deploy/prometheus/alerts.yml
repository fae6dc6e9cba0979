# Alerts for leasepool, for `rule_files` in prometheus.yml. They need a scrape at least once a minute.
# They assume no job name, so alert on `up == 0` for your job yourself.
# They read `pool_finding`, so that one finding cannot hide another.
# A replica's pool fires no critical alert, since its reads go to the primary.
# Test with `promtool test rules alerts_test.yml`.
groups:
  - name: leasepool
    rules:
      # A share of the time, so that a moment of calm does not start the wait again.
      - alert: LeasepoolSaturated
        expr: avg_over_time(leasepool_pool_finding{state="undersized"}[5m]) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} is too small for its load.
          runbook: docs/runbook.md#leasepoolsaturated

      # `for` is as long as the window, so one bad moment does not fire it.
      - alert: LeasepoolAcquireFailing
        expr: |
          rate(leasepool_acquire_timeouts_total{pool!~".+@replica[0-9]+"}[3m]) > 0
          or
          sum without (reason) (rate(leasepool_acquire_rejections_total{reason!="shutdown", pool!~".+@replica[0-9]+"}[3m])) > 0
        for: 3m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} is refusing requests for want of a backend.
          runbook: docs/runbook.md#leasepoolacquirefailing

      - alert: LeasepoolLeak
        expr: |
          leasepool_suspected_leaks > 0
          or
          max without (state) (leasepool_pool_finding{state="leak"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Clients of pool {{ $labels.pool }} on {{ $labels.instance }} sit idle inside a transaction.
          runbook: docs/runbook.md#leasepoolleak

      - alert: LeasepoolSlowBackend
        expr: avg_over_time(leasepool_pool_finding{state="slow_backend"}[5m]) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} is waiting on a slow server or a lock.
          runbook: docs/runbook.md#leasepoolslowbackend

      - alert: LeasepoolUnreachable
        expr: leasepool_pool_finding{state="unreachable", pool!~".+@replica[0-9]+"} == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} cannot open a backend, or gets no answer.
          runbook: docs/runbook.md#leasepoolunreachable

      # A switchover pauses a pool for seconds. This is for one that somebody forgot.
      - alert: LeasepoolPausedOrDisabled
        expr: leasepool_pool_finding{state=~"paused|disabled", pool!~".+@replica[0-9]+"} == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} is {{ $labels.state }}.
          runbook: docs/runbook.md#leasepoolpausedordisabled

      - alert: LeasepoolClientsFailing
        expr: avg_over_time(leasepool_pool_finding{state="clients_failing"}[3m]) > 0.5
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Logins or requests of pool {{ $labels.pool }} on {{ $labels.instance }} keep failing.
          runbook: docs/runbook.md#leasepoolclientsfailing

      # The early warning. The next alert fires when the time is nearly up.
      - alert: LeasepoolCredentialsFailing
        expr: leasepool_pool_finding{state="credentials_failing"} == 1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} cannot renew or replace its credentials.
          runbook: docs/runbook.md#leasepoolcredentialsfailing

      # Leases last from seconds to days, and a healthy one keeps about half of its TTL or more, so the limit is
      # relative. +Inf means no lease, as before the first is fetched, and must not count as the peak.
      # `== 0` keeps it firing once the peak has left the window.
      - alert: LeasepoolCredentialsExpiring
        expr: |
          leasepool_credential_ttl_seconds < max_over_time((leasepool_credential_ttl_seconds < +Inf)[6h:1m]) / 4
          or
          leasepool_credential_ttl_seconds == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            The credentials of pool {{ $labels.pool }} on {{ $labels.instance }} have
            {{ $value | humanizeDuration }} left, and no successor.
          runbook: docs/runbook.md#leasepoolcredentialsexpiring

      - alert: LeasepoolLeaseEndedClients
        expr: sum without (reason) (increase(leasepool_clients_ended_total{reason="lease_ended"}[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} ended a client at the end of its lease.
          runbook: docs/runbook.md#leasepoolleaseendedclients

      # Each operation by itself, or lookups that work would hide reads that fail. A rejected AppRole login is
      # retried too seldom to have a rate, so having no token counts too.
      - alert: LeasepoolVaultFailing
        expr: |
          sum without (outcome) (rate(leasepool_vault_requests_total{outcome!="ok"}[5m]))
            / sum without (outcome) (rate(leasepool_vault_requests_total[5m])) > 0.5
          or
          leasepool_vault_token_ttl_seconds == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            leasepool on {{ $labels.instance }}
            {{ if $labels.operation }}fails most {{ $labels.operation }} requests to Vault.
            {{- else }}has no Vault token.{{ end }}
          runbook: docs/runbook.md#leasepoolvaultfailing

      - alert: LeasepoolReloadFailed
        expr: leasepool_config_last_reload_successful == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: leasepool on {{ $labels.instance }} could not reload its config, and runs on the old one.
          runbook: docs/runbook.md#leasepoolreloadfailed

      # A pool that has left its budget keeps the values that it saw last, so these three pass over a paused one.
      - alert: LeasepoolBudgetStandingBack
        expr: leasepool_budget_standing_back == 1 unless ignoring (budget) leasepool_pool_paused == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: Budget {{ $labels.budget }} has no room for pool {{ $labels.pool }} on {{ $labels.instance }}.
          runbook: docs/runbook.md#leasepoolbudgetstandingback

      # An unused pool with min_size = 0 leaves its budget on purpose, so there must be a sign that it needs one.
      - alert: LeasepoolBudgetNotJoined
        expr: |
          (leasepool_budget_joined == 0 unless leasepool_budget_standing_back == 1)
          and ignoring (budget) (
            sum without (state) (leasepool_pool_connections) > 0
            or
            leasepool_pool_waiting_clients > 0
            or
            rate(leasepool_connect_failures_total[3m]) > 0
          )
          unless ignoring (budget) leasepool_pool_paused == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            Pool {{ $labels.pool }} on {{ $labels.instance }} cannot consult budget {{ $labels.budget }},
            and so cannot grow.
          runbook: docs/runbook.md#leasepoolbudgetnotjoined

      # Members disagree during every rollout that changes the number, so this waits longer.
      - alert: LeasepoolBudgetDisputed
        expr: |
          (leasepool_budget_disputed == 1 and leasepool_budget_joined == 1)
          unless ignoring (budget) leasepool_pool_paused == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Pool {{ $labels.pool }} on {{ $labels.instance }} sees members give budget {{ $labels.budget }}
            different sizes.
          runbook: docs/runbook.md#leasepoolbudgetdisputed

      # An unused pool with min_size = 0 does not check its replicas, so there must be reads.
      - alert: LeasepoolReplicaLeftOut
        expr: |
          leasepool_replica_serving == 0
          and ignoring (replica) (
            sum without (reason) (rate(leasepool_replica_fallbacks_total[5m])) > 0
            or
            sum without (replica) (rate(leasepool_replica_reads_total[5m])) > 0
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Pool {{ $labels.pool }} on {{ $labels.instance }} sends no reads to replica {{ $labels.replica }}.
          runbook: docs/runbook.md#leasepoolreplicaleftout

      # A log that nobody reads cannot report its own loss. A burst of one message is over before `for` has passed.
      - alert: LeasepoolLogLinesDropped
        expr: rate(leasepool_log_lines_dropped_total[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: leasepool on {{ $labels.instance }} keeps dropping log lines.
          runbook: docs/runbook.md#leasepoolloglinesdropped

      # With when_full = "refuse", logins fail before any line is lost.
      - alert: LeasepoolAuditFailing
        expr: |
          increase(leasepool_audit_lines_dropped_total[10m]) > 0
          or
          sum without (reason) (increase(leasepool_login_failures_total{reason="audit"}[10m])) > 0
        labels:
          severity: warning
        annotations:
          summary: leasepool on {{ $labels.instance }} cannot write its audit trail fast enough.
          runbook: docs/runbook.md#leasepoolauditfailing

      - alert: LeasepoolTokenKeysStale
        expr: leasepool_token_keys_age_seconds > 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: leasepool on {{ $labels.instance }} cannot read the keys that it checks tokens with.
          runbook: docs/runbook.md#leasepooltokenkeysstale
