"""The vLLM KV connector. This package is internal, but for the two connectors in `connector`.

A transfer copies a prompt's KV from a source engine into a sink engine, up to an `end_token`.
Usually the source is a prefill engine and the sink a decode engine, and any engine can be either.

vLLM runs one copy of the connector beside its scheduler and one in each worker. The scheduler's
copy decides and talks to the sidecar, and the workers' copies move bytes. Each end of a transfer
has a state machine in both places:

                    source                        sink
    scheduler       Leases: what is pinned        Loads: what a request waits for
    worker          Exports: what may be read     Pulls: what is being written

Those four do no I/O and know nothing of vLLM. Time comes in as an argument and effects leave as
values, so the simulation in the tests runs the very code that engines run.

Each layer of the package imports only from those listed before it:

    layout/      where a block's bytes are, as pure arithmetic
    state/       the state machines
    memory/      access to the KV cache, on the host or on a GPU
    transport/   connections, and the ways to move bytes
    worker/      the threads that serve and pull KV in a vLLM worker
    adapter/     all that depends on vLLM
    connector    the hooks that vLLM calls
"""
