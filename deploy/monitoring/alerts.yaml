# Prometheus alert rules for one installation of Sluice. List this file under `rule_files`.
groups:
  - name: sluice
    rules:
      - alert: SluiceServiceDown
        expr: |
          absent(sluice_build_info{component="webhook"})
          or absent(sluice_build_info{component="controller"})
          or absent(sluice_build_info{component="queue"})
          or absent(sluice_build_info{component="matcher"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of the {{ $labels.component }} answers scrapes.
          description: >-
            Read its log and restart it. Without the webhook, managed namespaces admit no pods;
            without the others, nothing new starts. If it is running, check telemetry.metrics_listen.

      - alert: SluiceOptionalServiceDown
        expr: |
          count by (component) (
            max_over_time(sluice_build_info{component=~"slurm-bridge|training|dashboard"}[1d])
          )
          unless count by (component) (sluice_build_info)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} ran within the last day, and is now gone.
          description: Read its log and restart it. If you removed it, silence this for a day.

      - alert: SluiceHasNoLeader
        expr: absent(sluice_queue_leading > 0) or absent(sluice_controller_leading > 0)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller is working with a queue, so nothing is placed or bound.
          description: >-
            Check that the queue reaches Postgres, and that the controller reaches the queue and the
            API server. Their logs name the connection that fails.

      - alert: SluiceRestarting
        expr: changes(process_start_time_seconds[30m]) > 3 and on (job, instance) sluice_build_info
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.component }} at {{ $labels.instance }} keeps restarting.
          description: Read the end of its previous log, and compare its memory with its limit.

      - alert: SluiceCertificateExpiring
        expr: sluice_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The certificate of the {{ $labels.component }} at {{ $labels.instance }} expires within a week.
          description: >-
            Check the CronJob sluice-renew, or cert-manager, and look in the service's log for
            "ignoring changed TLS files". The bridge needs its renewed files copied to it.

      - alert: SluiceAdmissionFailing
        expr: sum(rate(sluice_webhook_unanswered_total[5m])) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The webhook is dropping reviews, so users' pods and Jobs are refused.
          description: Add replicas of the webhook, or give it more CPU.

      - alert: SluiceCallsFailing
        expr: |
          sum by (method) (
            rate(sluice_grpc_calls_total{code=~"INTERNAL|UNKNOWN|UNAVAILABLE|DEADLINE_EXCEEDED"}[5m])
          )
          / sum by (method) (rate(sluice_grpc_calls_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.method }} fail."
          description: >-
            Read the log of the service that answers it. The public API needs Postgres, and the
            controller to check tokens.

      - alert: SluiceCommitsSlow
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(sluice_queue_commit_duration_seconds_bucket[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The slowest commits take {{ $value | humanizeDuration }}, and every start waits for one.
          description: Look at Postgres's disk latency, and in pg_stat_activity for waits on locks.

      - alert: SluiceMatcherSlow
        expr: |
          histogram_quantile(0.99,
            sum by (le) (rate(sluice_matcher_pass_duration_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The matcher's slowest passes take {{ $value | humanizeDuration }}.
          description: Give it more CPU, or lower queue.window or matcher.reservation_depth.

      - alert: SluiceWritesFailing
        expr: |
          sum by (kind) (rate(sluice_controller_writes_total{outcome="error"}[5m]))
          / sum by (kind) (rate(sluice_controller_writes_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The controller fails to {{ $labels.kind }} {{ $value | humanizePercentage }} of the time.
          description: >-
            Its log has the API server's answer. Check its rights with `sluice doctor`, and
            any other admission webhooks.

      - alert: SluiceJobsGoingBack
        expr: |
          sum(increase(sluice_queue_transitions_total{from="assumed", to="pending"}[15m])) > 5
          and
          sum(increase(sluice_queue_transitions_total{from="assumed", to="pending"}[15m]))
          / sum(increase(sluice_queue_transitions_total{from="assumed"}[15m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Many jobs are placed, fail to start, and go back to the queue.
          description: >-
            Read their reasons in dashboard.transitions. Usual causes are a full ResourceQuota, a
            policy that refuses their pods, and a queue.assume_timeout too short for large gangs.

      - alert: SluiceOutcomesLost
        expr: sum(increase(sluice_queue_failures_total{reason="OutcomeUnknown"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Jobs vanished before Sluice saw how they ended.
          description: >-
            Find them in dashboard.jobs by reason_code, and tell their owners, since they may have run.
            Check for a controller outage, and that the bridge's directory is intact.

      - alert: SluiceNodesAvoided
        expr: sum(sluice_queue_avoided_nodes) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Jobs keep failing on {{ $value }} of the nodes, which are now used last.
          description: >-
            `sluice doctor` names each node and its jobs, and `sluice why` says how they failed. If
            the node is at fault, cordon and repair it: it still gets work that fits nowhere else.

      - alert: SluiceJobsSetAside
        expr: sum(sluice_queue_jobs_set_aside) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Postgres refuses the rows of {{ $value }} of the jobs, so they are set aside.
          description: >-
            Other work goes on. The log of the queue's leader names each job, with Postgres's error.
            Correct or delete its workload, and report the error, since Sluice should have refused it sooner.

      - alert: SluiceSlurmSilent
        expr: sluice_slurm_answering == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Slurm does not answer the bridge at {{ $labels.instance }}, so submissions wait.
          description: Run `scontrol ping` as the bridge's user, and check slurmctld and munge.

      - alert: SluiceSlurmCommandsFailing
        expr: |
          sum by (command) (rate(sluice_slurm_commands_total{outcome="error"}[10m]))
          / sum by (command) (rate(sluice_slurm_commands_total[10m])) > 0.25
          unless on () sluice_slurm_answering == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of runs of {{ $labels.command }} fail."
          description: >-
            The bridge's log and the jobs' reasons have Slurm's words. For sbatch, check
            slurm_bridge.accounts and the accounts' limits.

      - alert: SluiceTrainingFailing
        expr: sum by (kind) (rate(sluice_training_reconciles_total{outcome="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} cannot be reconciled.
          description: The training service's log names the job and the API server's answer.
