# Runs DSH in GitHub Actions, and fails the job if it tried anything that ci-policy.yaml does not allow.
# Make that file from a trial run: dsh-egress policy suggest --run last
name: agent
on: workflow_dispatch
permissions: {contents: read}
jobs:
  agent:
    runs-on: self-hosted # with dsh and dsh-egress installed, and user namespaces allowed
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Run the task
        env:
          DEEPSEEK_API_KEY: ${{ secrets.DEEPSEEK_API_KEY }}
        run: dsh-egress run --policy ci-policy.yaml --fail-on-refusal -- dsh --profile headless "fix the tests"
      - name: Say what was refused
        if: always()
        run: |
          dsh-egress log --run last --denied
          dsh-egress report --run last --output "$RUNNER_TEMP/egress.html"
      - uses: actions/upload-artifact@v4
        if: always()
        with: {name: egress, path: "${{ runner.temp }}/egress.html"}
