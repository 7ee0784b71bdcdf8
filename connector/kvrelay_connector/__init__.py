"""The vLLM KV connector.

vLLM runs one copy beside its scheduler and one in each worker. The scheduler half decides and
talks to the sidecar; the worker half moves bytes. Each side of a transfer has a piece in both:

                    prefill side                   decode side
    scheduler/      leases: what is pinned         loads: what a request waits for
    worker/         exports: what may be read      pulls: what is being written

Those four modules do no I/O and know nothing of vLLM. Time comes in as an argument and effects
leave as values, so the simulation in the tests runs the very code that engines run.
"""
