"""One run of every admin command against a cluster, with the exit code that each should give."""

from tests.compatibility.cluster import loopback_address

REQUEST_ID = "my-request"


def run_admin_commands(version, cluster, gateway):
    """Return each outcome by its command line, where `ID` stands for an instance or transfer."""
    outcomes = {}
    finished = cluster.finished_transfer(cluster.post(gateway, request_id=REQUEST_ID))
    with version.command_line(cluster.control.address) as kvrelay:

        def run(line, id="", **env):
            name = " ".join([*env, line])
            outcomes[name] = kvrelay(line.replace(" ID", f" {id}"), **env)

        def run_both_ways(line, id=""):
            run(line, id)
            run(f"{line} --json", id)

        for line in ("status", "policy get", "instances list", "transfers list"):
            run_both_ways(line)
        run_both_ways("transfers get ID --layers", finished.id)
        run(f"transfers get {REQUEST_ID} --json")
        run(f"transfers list --state completed --request-id {REQUEST_ID} --limit 1 --json")
        run_both_ways("policy set max_queued=99 stall_timeout=45s overlap=chunk")
        for line in ("get ID", "watch ID", "set-role ID both", "clear-role ID", "evict ID"):
            run_both_ways(f"instances {line}", finished.prefill)
        run("instances resume ID", finished.prefill)
        run_both_ways("instances drain ID --wait", finished.prefill)
        run("instances resume ID --json", finished.prefill)
        cluster.wait_ready(finished.prefill)

        run("control --listen nowhere")
        run("policy set max_attempts=0")
        run("status", KVRELAY_CONTROL=loopback_address())
        run("instances get absent")
        run("status", KVRELAY_ADMIN_TOKEN="wrong")
        run("transfers cancel ID", finished.id)
        with cluster.live_transfer(gateway) as live:
            run_both_ways("transfers watch")
            run("instances drain ID --wait --timeout 0", live.decode)
            run("transfers cancel ID --json", live.id)
        cluster.admin.resume(live.decode)
        cluster.wait_ready(live.decode)
    return outcomes


FAILURES = {
    "control --listen nowhere": 1,
    "policy set max_attempts=0": 2,
    "KVRELAY_CONTROL status": 3,
    "instances get absent": 4,
    "KVRELAY_ADMIN_TOKEN status": 5,
    "transfers cancel ID": 6,
    "instances drain ID --wait --timeout 0": 7,
}


def expected_code(line):
    return 130 if "watch" in line else FAILURES.get(line, 0)
