# Run with `promtool test rules alerts_test.yml`. Samples are a minute apart, and `AxN` is N + 1 of them.
# Near misses stand beside the series that fire: an alert that is not listed fails the test.
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: saturation fires through a lull, and not for a short spell or a burst
    interval: 1m
    input_series:
      - series: leasepool_pool_finding{instance="a", pool="small", state="undersized"}
        values: 0x4 1x4 0 1x9
      - series: leasepool_pool_finding{instance="a", pool="brief", state="undersized"}
        values: 0x4 1x3 0x11
      - series: leasepool_pool_finding{instance="a", pool="bursty", state="undersized"}
        values: 0x20
      - series: leasepool_pool_finding{instance="a", pool="bursty", state="burst"}
        values: 1x20
    alert_rule_test:
      - { alertname: LeasepoolSaturated, eval_time: 11m, exp_alerts: [] }
      - alertname: LeasepoolSaturated
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: small, state: undersized }
            exp_annotations:
              summary: Pool small on a is too small for its load.
              runbook: docs/runbook.md#leasepoolsaturated

  - name: lasting timeouts or rejections fire once, and one bad moment or a shutdown does not
    interval: 1m
    input_series:
      - series: leasepool_acquire_timeouts_total{instance="a", pool="late"}
        values: 0+5x10
      - series: leasepool_acquire_timeouts_total{instance="a", pool="full"}
        values: 0x10
      - series: leasepool_acquire_rejections_total{instance="a", pool="full", reason="queue_full"}
        values: 0+5x10
      - series: leasepool_acquire_timeouts_total{instance="a", pool="both"}
        values: 0+5x10
      - series: leasepool_acquire_rejections_total{instance="a", pool="both", reason="queue_full"}
        values: 0+5x10
      - series: leasepool_acquire_rejections_total{instance="a", pool="both", reason="unreachable"}
        values: 0+5x10
      - series: leasepool_acquire_timeouts_total{instance="a", pool="once"}
        values: 0 50x9
      - series: leasepool_acquire_rejections_total{instance="a", pool="stopping", reason="shutdown"}
        values: 0+5x10
    alert_rule_test:
      - { alertname: LeasepoolAcquireFailing, eval_time: 3m, exp_alerts: [] }
      - alertname: LeasepoolAcquireFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: late }
            exp_annotations:
              summary: Pool late on a is refusing requests for want of a backend.
              runbook: docs/runbook.md#leasepoolacquirefailing
          - exp_labels: { severity: critical, instance: a, pool: full }
            exp_annotations:
              summary: Pool full on a is refusing requests for want of a backend.
              runbook: docs/runbook.md#leasepoolacquirefailing
          - exp_labels: { severity: critical, instance: a, pool: both }
            exp_annotations:
              summary: Pool both on a is refusing requests for want of a backend.
              runbook: docs/runbook.md#leasepoolacquirefailing

  - name: a leak fires by either sign, and not if it ends in time
    interval: 1m
    input_series:
      - series: leasepool_suspected_leaks{instance="a", pool="old"}
        values: 1x10
      - series: leasepool_pool_finding{instance="a", pool="old", state="leak"}
        values: 0x10
      - series: leasepool_suspected_leaks{instance="a", pool="filled"}
        values: 0x2 3x7
      - series: leasepool_pool_finding{instance="a", pool="filled", state="leak"}
        values: 1x10
      - series: leasepool_suspected_leaks{instance="a", pool="ended"}
        values: 1x4 0x5
      - series: leasepool_pool_finding{instance="a", pool="ended", state="leak"}
        values: 1x4 0x5
    alert_rule_test:
      - { alertname: LeasepoolLeak, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasepoolLeak
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: old }
            exp_annotations:
              summary: Clients of pool old on a sit idle inside a transaction.
              runbook: docs/runbook.md#leasepoolleak
          - exp_labels: { severity: warning, instance: a, pool: filled }
            exp_annotations:
              summary: Clients of pool filled on a sit idle inside a transaction.
              runbook: docs/runbook.md#leasepoolleak

  - name: a slow backend fires, and a short spell or another diagnosis does not
    interval: 1m
    input_series:
      - series: leasepool_pool_finding{instance="a", pool="slow", state="slow_backend"}
        values: 0x4 1x15
      - series: leasepool_pool_finding{instance="a", pool="brief", state="slow_backend"}
        values: 0x4 1x3 0x11
      - series: leasepool_pool_finding{instance="a", pool="small", state="slow_backend"}
        values: 0x20
      - series: leasepool_pool_finding{instance="a", pool="small", state="undersized"}
        values: 1x20
    alert_rule_test:
      - { alertname: LeasepoolSlowBackend, eval_time: 11m, exp_alerts: [] }
      - alertname: LeasepoolSlowBackend
        eval_time: 13m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: slow, state: slow_backend }
            exp_annotations:
              summary: Pool slow on a is waiting on a slow server or a lock.
              runbook: docs/runbook.md#leasepoolslowbackend

  - name: an outage fires, and a quick failover does not
    interval: 1m
    input_series:
      - series: leasepool_pool_finding{instance="a", pool="down", state="unreachable"}
        values: 0 1x4
      - series: leasepool_pool_finding{instance="a", pool="failover", state="unreachable"}
        values: 0 1 0x3
    alert_rule_test:
      - { alertname: LeasepoolUnreachable, eval_time: 1m, exp_alerts: [] }
      - alertname: LeasepoolUnreachable
        eval_time: 2m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: down, state: unreachable }
            exp_annotations:
              summary: Pool down on a cannot open a backend, or gets no answer.
              runbook: docs/runbook.md#leasepoolunreachable

  - name: a forgotten pause or disable fires, and a switchover does not
    interval: 1m
    input_series:
      - series: leasepool_pool_finding{instance="a", pool="both", state="paused"}
        values: 0 1x4
      - series: leasepool_pool_finding{instance="a", pool="both", state="disabled"}
        values: 0 1x4
      - series: leasepool_pool_finding{instance="a", pool="switchover", state="paused"}
        values: 0 1 1 0x2
    alert_rule_test:
      - { alertname: LeasepoolPausedOrDisabled, eval_time: 2m, exp_alerts: [] }
      - alertname: LeasepoolPausedOrDisabled
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: both, state: paused }
            exp_annotations:
              summary: Pool both on a is paused.
              runbook: docs/runbook.md#leasepoolpausedordisabled
          - exp_labels: { severity: critical, instance: a, pool: both, state: disabled }
            exp_annotations:
              summary: Pool both on a is disabled.
              runbook: docs/runbook.md#leasepoolpausedordisabled

  - name: failing clients fire through a lull, and one bad minute does not
    interval: 1m
    input_series:
      - series: leasepool_pool_finding{instance="a", pool="limit", state="clients_failing"}
        values: 0x4 1x2 0 1x5
      - series: leasepool_pool_finding{instance="a", pool="brief", state="clients_failing"}
        values: 0x5 1 0x7
    alert_rule_test:
      - { alertname: LeasepoolClientsFailing, eval_time: 7m, exp_alerts: [] }
      - alertname: LeasepoolClientsFailing
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: limit, state: clients_failing }
            exp_annotations:
              summary: Logins or requests of pool limit on a keep failing.
              runbook: docs/runbook.md#leasepoolclientsfailing

  - name: failing credentials fire, and a restart of Vault does not
    interval: 1m
    input_series:
      - series: leasepool_pool_finding{instance="a", pool="sealed", state="credentials_failing"}
        values: 0 1x4
      - series: leasepool_pool_finding{instance="a", pool="restart", state="credentials_failing"}
        values: 0 1 1 0x2
    alert_rule_test:
      - { alertname: LeasepoolCredentialsFailing, eval_time: 2m, exp_alerts: [] }
      - alertname: LeasepoolCredentialsFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: sealed, state: credentials_failing }
            exp_annotations:
              summary: Pool sealed on a cannot renew or replace its credentials.
              runbook: docs/runbook.md#leasepoolcredentialsfailing

  - name: a lease of an hour fires below a quarter, and still does long after its end
    interval: 1m
    input_series:
      - series: leasepool_credential_ttl_seconds{instance="a", pool="hour"}
        values: 3600-60x60 0x480
    alert_rule_test:
      - { alertname: LeasepoolCredentialsExpiring, eval_time: 46m, exp_alerts: [] }
      - alertname: LeasepoolCredentialsExpiring
        eval_time: 47m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: hour }
            exp_annotations:
              summary: The credentials of pool hour on a have 13m 0s left, and no successor.
              runbook: docs/runbook.md#leasepoolcredentialsexpiring
      - alertname: LeasepoolCredentialsExpiring
        eval_time: 9h
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: hour }
            exp_annotations:
              summary: The credentials of pool hour on a have 0s left, and no successor.
              runbook: docs/runbook.md#leasepoolcredentialsexpiring

  - name: a lease of seconds fires once it has ended
    interval: 1m
    input_series:
      - series: leasepool_credential_ttl_seconds{instance="a", pool="short"}
        values: 6 4 5 0x5
    alert_rule_test:
      - { alertname: LeasepoolCredentialsExpiring, eval_time: 3m, exp_alerts: [] }
      - alertname: LeasepoolCredentialsExpiring
        eval_time: 4m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: short }
            exp_annotations:
              summary: The credentials of pool short on a have 0s left, and no successor.
              runbook: docs/runbook.md#leasepoolcredentialsexpiring

  - name: a lease of a day fires with about two hours left
    interval: 1m
    input_series:
      - series: leasepool_credential_ttl_seconds{instance="a", pool="day"}
        values: 86400-60x1440
    alert_rule_test:
      - { alertname: LeasepoolCredentialsExpiring, eval_time: 21h55m, exp_alerts: [] }
      - alertname: LeasepoolCredentialsExpiring
        eval_time: 22h5m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, pool: day }
            exp_annotations:
              summary: The credentials of pool day on a have 1h 55m 0s left, and no successor.
              runbook: docs/runbook.md#leasepoolcredentialsexpiring

  - name: healthy leases, no lease, a first lease and one revoked lease do not fire
    interval: 1m
    input_series:
      - series: leasepool_credential_ttl_seconds{instance="a", pool="hour"}
        values: 3600-60x33 3600-60x33
      - series: leasepool_credential_ttl_seconds{instance="a", pool="short"}
        values: 6 3 2.7 2.7 5 4x60
      - series: leasepool_credential_ttl_seconds{instance="a", pool="static"}
        values: +Inf +Inf +Inf +Inf +Inf
      - series: leasepool_credential_ttl_seconds{instance="a", pool="started"}
        values: +Inf +Inf 3600-60x20
      - series: leasepool_credential_ttl_seconds{instance="a", pool="revoked"}
        values: 3600 3540 0 3600-60x20
    alert_rule_test:
      - { alertname: LeasepoolCredentialsExpiring, eval_time: 3m, exp_alerts: [] }
      - { alertname: LeasepoolCredentialsExpiring, eval_time: 4m, exp_alerts: [] }
      - { alertname: LeasepoolCredentialsExpiring, eval_time: 33m, exp_alerts: [] }

  - name: one failing operation fires, and a minority of failures or a single one does not
    interval: 1m
    input_series:
      - series: leasepool_vault_requests_total{instance="a", operation="read", outcome="ok"}
        values: 1x10
      - series: leasepool_vault_requests_total{instance="a", operation="read", outcome="denied"}
        values: 0+30x10
      - series: leasepool_vault_requests_total{instance="a", operation="lookup", outcome="ok"}
        values: 0+300x10
      - series: leasepool_vault_requests_total{instance="flaky", operation="lookup", outcome="ok"}
        values: 0+16x10
      - series: leasepool_vault_requests_total{instance="flaky", operation="lookup", outcome="rate_limited"}
        values: 0+14x10
      - series: leasepool_vault_requests_total{instance="once", operation="revoke", outcome="ok"}
        values: 1x10
      - series: leasepool_vault_requests_total{instance="once", operation="revoke", outcome="unreachable"}
        values: 0 1x9
    alert_rule_test:
      - { alertname: LeasepoolVaultFailing, eval_time: 5m, exp_alerts: [] }
      - alertname: LeasepoolVaultFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, operation: read }
            exp_annotations:
              summary: leasepool on a fails most read requests to Vault.
              runbook: docs/runbook.md#leasepoolvaultfailing

  - name: having no token fires though logins are rare, and a late login or an endless token does not
    interval: 1m
    input_series:
      - series: leasepool_vault_token_ttl_seconds{instance="a"}
        values: 0x10
      - series: leasepool_vault_requests_total{instance="a", operation="login", outcome="rejected"}
        values: 2x10
      - series: leasepool_vault_token_ttl_seconds{instance="late"}
        values: 0x4 3600-60x5
      - series: leasepool_vault_token_ttl_seconds{instance="endless"}
        values: +Inf +Inf +Inf +Inf +Inf +Inf
    alert_rule_test:
      - { alertname: LeasepoolVaultFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasepoolVaultFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: leasepool on a has no Vault token.
              runbook: docs/runbook.md#leasepoolvaultfailing

  - name: a failed reload fires, unless it is mended in time
    interval: 1m
    input_series:
      - series: leasepool_config_last_reload_successful{instance="a"}
        values: 1 0x9
      - series: leasepool_config_last_reload_successful{instance="mended"}
        values: 1 0x4 1x4
    alert_rule_test:
      - { alertname: LeasepoolReloadFailed, eval_time: 5m, exp_alerts: [] }
      - alertname: LeasepoolReloadFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: leasepool on a could not reload its config, and runs on the old one.
              runbook: docs/runbook.md#leasepoolreloadfailed

  - name: standing back fires, and not for a rollout, a paused pool or an unused one
    interval: 1m
    input_series:
      - series: leasepool_budget_standing_back{instance="a", pool="surplus", budget="all"}
        values: 1x20
      - series: leasepool_pool_paused{instance="a", pool="surplus"}
        values: 0x20
      - series: leasepool_budget_standing_back{instance="paused", pool="surplus", budget="all"}
        values: 1x20
      - series: leasepool_pool_paused{instance="paused", pool="surplus"}
        values: 1x20
      - series: leasepool_budget_standing_back{instance="a", pool="rollout", budget="all"}
        values: 1x3 0x16
      - series: leasepool_budget_joined{instance="a", pool="unused", budget="all"}
        values: 0x20
      - series: leasepool_budget_standing_back{instance="a", pool="unused", budget="all"}
        values: 0x20
    alert_rule_test:
      - { alertname: LeasepoolBudgetStandingBack, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasepoolBudgetStandingBack
        eval_time: 5m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: surplus, budget: all }
            exp_annotations:
              summary: Budget all has no room for pool surplus on a.
              runbook: docs/runbook.md#leasepoolbudgetstandingback

  - name: a pool outside its budget fires by any sign of need, and not if unused, paused, standing back or soon back
    interval: 1m
    input_series:
      - series: leasepool_budget_joined{instance="a", pool="holding", budget="all"}
        values: 0x20
      - series: leasepool_budget_standing_back{instance="a", pool="holding", budget="all"}
        values: 0x20
      - series: leasepool_pool_paused{instance="a", pool="holding"}
        values: 0x20
      - series: leasepool_pool_connections{instance="a", pool="holding", state="idle"}
        values: 1x20
      - series: leasepool_budget_joined{instance="a", pool="waited_for", budget="all"}
        values: 0x20
      - series: leasepool_pool_waiting_clients{instance="a", pool="waited_for"}
        values: 2x20
      - series: leasepool_budget_joined{instance="a", pool="failing", budget="all"}
        values: 0x20
      - series: leasepool_connect_failures_total{instance="a", pool="failing"}
        values: 0+20x20
      - series: leasepool_budget_joined{instance="a", pool="unused", budget="all"}
        values: 0x20
      - series: leasepool_budget_standing_back{instance="a", pool="unused", budget="all"}
        values: 0x20
      - series: leasepool_pool_paused{instance="a", pool="unused"}
        values: 0x20
      - series: leasepool_pool_connections{instance="a", pool="unused", state="idle"}
        values: 0x20
      - series: leasepool_pool_waiting_clients{instance="a", pool="unused"}
        values: 0x20
      - series: leasepool_connect_failures_total{instance="a", pool="unused"}
        values: 0x20
      - series: leasepool_budget_joined{instance="a", pool="failed_once", budget="all"}
        values: 0x20
      - series: leasepool_connect_failures_total{instance="a", pool="failed_once"}
        values: 0 4x19
      - series: leasepool_budget_joined{instance="a", pool="paused", budget="all"}
        values: 0x20
      - series: leasepool_pool_paused{instance="a", pool="paused"}
        values: 1x20
      - series: leasepool_pool_waiting_clients{instance="a", pool="paused"}
        values: 2x20
      - series: leasepool_budget_joined{instance="a", pool="surplus", budget="all"}
        values: 0x20
      - series: leasepool_budget_standing_back{instance="a", pool="surplus", budget="all"}
        values: 1x20
      - series: leasepool_pool_waiting_clients{instance="a", pool="surplus"}
        values: 2x20
      - series: leasepool_budget_joined{instance="a", pool="rejoined", budget="all"}
        values: 0x3 1x16
      - series: leasepool_pool_connections{instance="a", pool="rejoined", state="idle"}
        values: 1x20
    alert_rule_test:
      - { alertname: LeasepoolBudgetNotJoined, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasepoolBudgetNotJoined
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: holding, budget: all }
            exp_annotations:
              summary: Pool holding on a cannot consult budget all, and so cannot grow.
              runbook: docs/runbook.md#leasepoolbudgetnotjoined
          - exp_labels: { severity: warning, instance: a, pool: waited_for, budget: all }
            exp_annotations:
              summary: Pool waited_for on a cannot consult budget all, and so cannot grow.
              runbook: docs/runbook.md#leasepoolbudgetnotjoined
          - exp_labels: { severity: warning, instance: a, pool: failing, budget: all }
            exp_annotations:
              summary: Pool failing on a cannot consult budget all, and so cannot grow.
              runbook: docs/runbook.md#leasepoolbudgetnotjoined

  - name: a lasting dispute fires, and not during a rollout, or in a pool that is paused or has left
    interval: 1m
    input_series:
      - series: leasepool_budget_joined{instance="a", pool="member", budget="all"}
        values: 1x20
      - series: leasepool_budget_disputed{instance="a", pool="member", budget="all"}
        values: 1x20
      - series: leasepool_pool_paused{instance="a", pool="member"}
        values: 0x20
      - series: leasepool_budget_joined{instance="a", pool="rollout", budget="all"}
        values: 1x20
      - series: leasepool_budget_disputed{instance="a", pool="rollout", budget="all"}
        values: 1x9 0x10
      - series: leasepool_budget_joined{instance="a", pool="paused", budget="all"}
        values: 1x20
      - series: leasepool_budget_disputed{instance="a", pool="paused", budget="all"}
        values: 1x20
      - series: leasepool_pool_paused{instance="a", pool="paused"}
        values: 1x20
      - series: leasepool_budget_joined{instance="a", pool="unused", budget="all"}
        values: 0x20
      - series: leasepool_budget_disputed{instance="a", pool="unused", budget="all"}
        values: 1x20
    alert_rule_test:
      - { alertname: LeasepoolBudgetDisputed, eval_time: 14m, exp_alerts: [] }
      - alertname: LeasepoolBudgetDisputed
        eval_time: 15m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: member, budget: all }
            exp_annotations:
              summary: Pool member on a sees members give budget all different sizes.
              runbook: docs/runbook.md#leasepoolbudgetdisputed

  - name: lasting loss of log lines fires, and one burst does not
    interval: 1m
    input_series:
      - series: leasepool_log_lines_dropped_total{instance="a"}
        values: 0+100x20
      - series: leasepool_log_lines_dropped_total{instance="burst"}
        values: 0 5000x19
    alert_rule_test:
      - { alertname: LeasepoolLogLinesDropped, eval_time: 15m, exp_alerts: [] }
      - alertname: LeasepoolLogLinesDropped
        eval_time: 16m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations:
              summary: leasepool on a keeps dropping log lines.
              runbook: docs/runbook.md#leasepoolloglinesdropped

  - name: one client that its lease ended fires for a while, and other ends do not
    interval: 1m
    input_series:
      - series: leasepool_clients_ended_total{instance="a", pool="orders", reason="lease_ended"}
        values: 0x4 1x30
      - series: leasepool_clients_ended_total{instance="a", pool="other", reason="killed"}
        values: 0+1x35
    alert_rule_test:
      - { alertname: LeasepoolLeaseEndedClients, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasepoolLeaseEndedClients
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: orders }
            exp_annotations:
              summary: Pool orders on a ended a client at the end of its lease.
              runbook: docs/runbook.md#leasepoolleaseendedclients
      - { alertname: LeasepoolLeaseEndedClients, eval_time: 25m, exp_alerts: [] }

  - name: one lost audit line fires, and so does a login that the trail has kept out
    interval: 1m
    input_series:
      - series: leasepool_audit_lines_dropped_total{instance="drops"}
        values: 0x4 1x30
      - series: leasepool_login_failures_total{instance="refuses", reason="audit"}
        values: 0x4 1x30
      - series: leasepool_login_failures_total{instance="other", reason="password"}
        values: 0+1x35
    alert_rule_test:
      - { alertname: LeasepoolAuditFailing, eval_time: 4m, exp_alerts: [] }
      - alertname: LeasepoolAuditFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: { severity: warning, instance: drops }
            exp_annotations:
              summary: leasepool on drops cannot write its audit trail fast enough.
              runbook: docs/runbook.md#leasepoolauditfailing
          - exp_labels: { severity: warning, instance: refuses }
            exp_annotations:
              summary: leasepool on refuses cannot write its audit trail fast enough.
              runbook: docs/runbook.md#leasepoolauditfailing
      - { alertname: LeasepoolAuditFailing, eval_time: 25m, exp_alerts: [] }

  - name: keys that have not been read for an hour fire
    interval: 1m
    input_series:
      - series: leasepool_token_keys_age_seconds{instance="stale"}
        values: 0+60x70
      - series: leasepool_token_keys_age_seconds{instance="fresh"}
        values: 200x70
    alert_rule_test:
      - { alertname: LeasepoolTokenKeysStale, eval_time: 60m, exp_alerts: [] }
      - alertname: LeasepoolTokenKeysStale
        eval_time: 67m
        exp_alerts:
          - exp_labels: { severity: warning, instance: stale }
            exp_annotations:
              summary: leasepool on stale cannot read the keys that it checks tokens with.
              runbook: docs/runbook.md#leasepooltokenkeysstale

  - name: a replica that is left out warns while its pool has reads, and is never critical
    interval: 1m
    input_series:
      - series: leasepool_replica_serving{instance="a", pool="busy", replica="db2:5432"}
        values: 0x15
      - series: leasepool_replica_serving{instance="a", pool="busy", replica="db3:5432"}
        values: 1x15
      - series: leasepool_replica_reads_total{instance="a", pool="busy", replica="db3:5432"}
        values: 0+5x15
      - series: leasepool_replica_serving{instance="a", pool="unused", replica="db2:5432"}
        values: 0x15
      - series: leasepool_replica_fallbacks_total{instance="a", pool="unused", reason="unchecked"}
        values: 3x15
      - series: leasepool_pool_finding{instance="a", pool="busy@replica1", state="unreachable"}
        values: 1x15
      - series: leasepool_pool_finding{instance="a", pool="busy@replica1", state="paused"}
        values: 1x15
      - series: leasepool_acquire_rejections_total{instance="a", pool="busy@replica1", reason="unreachable"}
        values: 0+5x15
    alert_rule_test:
      - { alertname: LeasepoolUnreachable, eval_time: 12m, exp_alerts: [] }
      - { alertname: LeasepoolPausedOrDisabled, eval_time: 12m, exp_alerts: [] }
      - { alertname: LeasepoolAcquireFailing, eval_time: 12m, exp_alerts: [] }
      - { alertname: LeasepoolReplicaLeftOut, eval_time: 9m, exp_alerts: [] }
      - alertname: LeasepoolReplicaLeftOut
        eval_time: 12m
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, pool: busy, replica: "db2:5432" }
            exp_annotations:
              summary: Pool busy on a sends no reads to replica db2:5432.
              runbook: docs/runbook.md#leasepoolreplicaleftout
