# The deployments of `npuflow deploy`, for plain `prefect deploy --all`.
# Copy this file to your own project, and point the `find-suite` step at your suite.
name: npuflow

build:
  - prefect.deployments.steps.run_shell_script:
      id: find-suite
      script: realpath -e examples/kernels  # a worker runs elsewhere, so the path must be absolute
      stream_output: false

pull: []  # the worker imports the flow from its own npuflow, and the flow fetches `ref`

definitions:
  deployment: &deployment
    entrypoint: npuflow.flows.deployed_flow.suite_run
    work_pool: {name: npuflow}
    enforce_parameter_schema: false  # the flow checks them, and lets `-p filter=softmax` be a list

deployments:
  - <<: *deployment
    name: on-demand
    description: Run the suite now.
    tags: [on-demand]
    parameters:
      suite: "{{ find-suite.stdout }}"

  - <<: *deployment
    name: nightly
    description: Run the suite on a schedule. It yields the cards to every other run.
    tags: [nightly]
    schedules:
      - {cron: 0 2 * * *, timezone: UTC}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}
    parameters:
      suite: "{{ find-suite.stdout }}"
      priority: -10
      # ref: origin/main

  - <<: *deployment
    name: pre-merge
    description: Test the branch that is named in `ref`. It gets the cards first.
    tags: [pre-merge]
    parameters:
      suite: "{{ find-suite.stdout }}"
      priority: 10
