"""A toy vLLM around the connector's real state logic.

A block's layer holds a tag that says whose KV it is, so any stale or foreign byte shows, also in a
block that was cached, lent, and passed on by the engine that borrowed it. Whatever is computed
from a wrong byte is wrong too.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.groups import Group, Groups
from kvrelay_connector.layout.read_plan import topology_of
from kvrelay_connector.state.engine_transfers import EngineTransfers
from kvrelay_connector.state.exports import Exports
from kvrelay_connector.state.messages import Begin, Grant, Order, Revoke, Settled, Stop, Vouch
from kvrelay_connector.state.pulls import Pulls
from kvrelay_core.engine_config import Ticket
from kvrelay_sidecar.api.calls import InstanceLost
from tests.connector.dense import dense_map
from tests.simulation.cache import BLOCK, Pool, Text, blocks_for
from tests.simulation.loop import require
from tests.simulation.wire import read

LAYERS, STEP_TOKENS = 2, 10
LEFT_TO_SINK = 2
FEATURES = [types.FEATURE_LOANS, types.FEATURE_PACING, types.FEATURE_TAILS]
STEP_TIMES = types.StepTimes(fixed=0.1, per_stream=0.001, per_token=0.03, margin=1, step_margin=1)
"""What it tells the planner. It is not really paced, and reports no progress."""


@dataclass(eq=False)
class Job:
    """One engine's request."""

    id: str
    text: Text
    ticket: Ticket | None
    outputs: int
    on_end: object
    computed: int = 0
    blocks: list = field(default_factory=list)
    loading: bool = False
    load_end: int = 0
    delivered: int = 0
    waits_for_layers: bool = False
    """True for a stripe's leg with a synchronous load. Its blocks are cached only afterwards."""
    is_spoilt: bool = False
    lends: bool = False
    """True for a lender's leg until its cached blocks have been announced."""
    aborted: bool = False
    harm: object = None
    """Called when the engine begins to compute the job, if that does it harm."""

    def tag(self, index, layer):
        return self.text.content(index), layer


class Engine:
    def __init__(self, world, host, address, send, takes_loans):
        self.world, self.host, self.loop = world, host, world.loop
        self.cache = dense_map(LAYERS, BLOCK, block_bytes=1)
        self.description = types.Engine(
            incarnation=world.new_id(),
            ranks=[types.Rank(address=address)],
            block_size=BLOCK,
            total_blocks=world.pool_size,
            features=FEATURES if takes_loans else [],
            slots=64,
            step_tokens=STEP_TOKENS,
            stripe_tokens=world.stripe_tokens if takes_loans else 0,
            transports=["tcp"],
            topology=topology_of([self.cache.description]),
        )
        self.alive, self.hung = True, False
        self.pool, self.memory, self.jobs, self.inbox = Pool(world.pool_size), {}, {}, []
        self.keys = set()
        """What the index would hold for it if no update were lost."""
        self.answered = []
        """The texts that it has answered, for a handover."""
        self.transfers = EngineTransfers(self.pool, Groups([Group(BLOCK)]), ranks=1)
        self.exports = Exports(self.description.incarnation, self.cache)
        self.pulls = Pulls(self.cache, 0)
        self.unconfirmed = None
        """The job whose synchronous load has not ended. The job itself may have."""
        self._running_reads = Counter()
        self._send = send
        self._stepping = self._is_full = False
        self.loop.spawn(host, self._beat())

    def add(self, job):
        self.jobs[job.id] = job
        if ticket := job.ticket:
            is_new = ticket.cached_only or ticket.load_transfer_id or ticket.tail_tokens
            is_new = is_new or ticket.stripe
            require(self.description.features or not is_new, "a released engine got a chain's leg")
            self.transfers.admit(self.host.now, job.id, ticket, job.text.prompt, job.text.tokens)
            job.lends = ticket.cached_only
            if ticket.stripe and not job.lends:
                span = ticket.stripe.span(job.text.tokens, ticket.alignment)
                self.transfers.stripes.add(job.id, ticket.stripe, job.text.prompt, span)
                job.text = replace(job.text, tokens=span.stop or job.text.tokens)
            head = (job.text.tokens - ticket.tail_tokens) // BLOCK * BLOCK
            if ticket.tail_tokens and head > 0:
                self.transfers.leases.end_early(job.id, head)
                job.text = replace(job.text, tokens=head)
        if not self._stepping:
            self._stepping = True
            self.loop.spawn(self.host, self._run())

    def command(self, command):
        if command.HasField("resync"):
            self._report_keys(complete=True)
            return
        borrows = command.pull_order.end_token
        require(self.description.features or not borrows, "a released engine was told to borrow")
        self.inbox.append((self.host.now, command))
        if command.HasField("pull_order") and self.loop.chance(0.8):
            self.loop.spawn(self.host, self._send_to_worker(command.pull_order))

    def _send_to_worker(self, order):
        """The copy of an order that goes straight to the worker may be lost, or come steps late."""
        yield self.loop.random.uniform(0, 3 if self.loop.chance(0.2) else 0.01)
        if self.alive:
            self.pulls.extend(order)
            self.start_fetches()

    def abort(self, job):
        if job.id in self.jobs and not job.aborted:
            job.aborted = True
            self.transfers.request_finished(job.id)

    def crash(self):
        self.alive = False
        for job in list(self.jobs.values()):
            job.on_end(InstanceLost("its engine died"))

    def start_fetches(self):
        for fetch in self.pulls.start_fetches():
            self._running_reads[fetch.transfer_id] += 1
            self.loop.spawn(self.host, self._read(fetch))

    def _read(self, fetch):
        yield from read(self.world, self, fetch)
        self._running_reads[fetch.transfer_id] -= 1

    def loader_of(self, transfer_id):
        jobs = filter(None, [*self.jobs.values(), self.unconfirmed])
        return next(
            (job for job in jobs if job.loading and job.ticket.load_id == transfer_id), None
        )

    def _beat(self):
        while self.alive:
            self.pool.cached_keys.spot_check()
            self._report_keys()
            holdings = self.transfers.holdings()
            holdings.cache_sequence = self.pool.cached_keys.sequence
            self._send(pb.Report(holdings=holdings))
            if self.world.has_objectives and self.description.features:
                self._send(pb.Report(step_times=STEP_TIMES))
            yield self.transfers.timings.heartbeat_interval

    def _run(self):
        while self.alive and (self.jobs or self.transfers.busy):
            batch = self._schedule()
            self._plan(batch)
            deadline = self.host.now + self.transfers.timings.silence_timeout
            for layer in range(LAYERS):
                yield from self._await_layer(batch, layer, deadline)
                yield self.loop.random.uniform(0.02, 0.2) if batch else 0.1
                for job in batch:
                    harm, job.harm = job.harm, None
                    if harm and self.alive and not self.hung:
                        harm()
                if self.hung or not self.alive:
                    return
                for job, end in batch.items():
                    for index in range(job.computed // BLOCK, blocks_for(end)):
                        tag = "spoilt" if job.is_spoilt else job.tag(index, layer)
                        self.memory[job.blocks[index], layer] = tag
                if batch and self.loop.chance(0.9):  # Some attention layers never call the hook.
                    self._publish(self.exports.step, [layer])
            self.pulls.end_step()
            self._publish(self.exports.close_step(), range(LAYERS))
            self._finish_step(batch)
        self._stepping = False

    def _await_layer(self, batch, layer, deadline):
        if (job := self.unconfirmed) not in batch:
            return
        require(len(batch) == 1, "a request shared a step that waits for another engine")
        if not (self.world.chaos and self.loop.chance(0.02)):  # vLLM may skip the hook.
            while self.alive and not self.pulls.is_ready(layer) and self.host.now < deadline:
                yield 0.02
            self.pulls.use(layer)
        job.is_spoilt |= not self._is_right(job, job.computed // BLOCK, [layer])

    def _is_right(self, job, blocks, layers=range(LAYERS)):
        places = ((index, layer) for index in range(blocks) for layer in layers)
        return all(self.memory.get((job.blocks[i], n)) == job.tag(i, n) for i, n in places)

    def _publish(self, step, layers):
        if step:
            self.exports.computed(self.host.now, step, layers)
        elif len(layers) == 1:
            self.exports.layers_computed += 1

    def _schedule(self):
        """As in vLLM, a request that finds no room holds up the whole queue behind it."""
        batch, budget, self._is_full = {}, STEP_TOKENS, False
        for job in list(self.jobs.values()):
            if job.loading and not job.waits_for_layers:
                continue
            if job.aborted:
                self._drop(job)
            elif (
                job.blocks
                and self.world.chaos
                and not job.waits_for_layers
                and self.loop.chance(0.03)
            ):
                self.pool.unpin(job.blocks)  # A preemption, of which no connector hears.
                job.blocks, job.computed = [], 0
            elif (job.blocks or self._admit(job)) and budget:
                batch[job] = min(job.text.tokens, job.computed + budget)
                budget -= batch[job] - job.computed
                if batch[job] > job.computed and not job.waits_for_layers:
                    self.pool.enter(job.text, job.blocks, batch[job])
        return batch

    def _admit(self, job):
        if job.lends or self._is_full:
            return False
        if self.transfers.loads.expects(job.id):
            self._handle_commands()
        found = self.pool.find(job.text, job.text.tokens - 1)
        if (remote := self.transfers.match(job.id, len(found) * BLOCK)) is None:
            return False
        self.transfers.stripes.decline_if_longer(job.id, STEP_TOKENS)
        if not self.transfers.stripes.admits(job.id, remote, is_idle=not self._running()):
            self.transfers.loads.put_off(job.id)
            return False
        new = blocks_for(job.text.tokens) - len(found)
        if new > len(self.pool.idle.keys() - found):
            self._is_full = True
            return False
        self.pool.pin(found)
        job.blocks = found + self.pool.take(new)
        job.computed = job.delivered = len(found) * BLOCK
        if remote:
            admitted = job.ticket.load_id in self.world.admitted
            require(admitted, "6: a sink reserved blocks before its source admitted the request")
            job.loading, job.load_end = True, job.computed + remote
            if self.transfers.loads.is_synchronous(job.id):
                job.waits_for_layers, job.computed, self.unconfirmed = True, job.load_end, job
                patience = self.transfers.timings.silence_timeout
                self.transfers.stripes.reserve(job.id, [job.blocks], patience)
                self.world.outcomes["stripes of two prompts"] += self._has_other_stripes(job)
            else:
                self.transfers.loads.reserve(job.id, [job.blocks])
        return job.waits_for_layers or not remote

    def _running(self):
        jobs = (job for job in self.jobs.values() if job.blocks)
        return [job for job in jobs if job.waits_for_layers or not job.loading]

    def _has_other_stripes(self, job):
        legs = (it for it in self.jobs.values() if it.id in self.transfers.stripes)
        return any(leg.text.family != job.text.family for leg in legs)

    def _lend(self, job):
        """Announce what is cached, and leave the leg one token to compute, as `Lending` does."""
        stripe, end = job.ticket.stripe, job.text.tokens
        end = stripe.span(end, BLOCK).stop if stripe else end
        found = self.pool.find(job.text, end - LEFT_TO_SINK)
        self.transfers.leases.lend(job.id, len(found) * BLOCK, [types.BlockRun(block_ids=found)])
        job.lends, job.text = False, replace(job.text, tokens=1)

    def _handle_commands(self):
        for received, command in self.inbox:
            self.transfers.handle_command(received, command)
        self.inbox.clear()

    def _plan(self, batch):
        self._handle_commands()
        self.transfers.expire(self.host.now)
        for job in self.jobs.values():
            if job.lends:
                self._lend(job)
        stripes = self.transfers.stripes
        for job in self._running():
            lingers = job.outputs > 1 or batch.get(job, 0) < job.text.tokens
            if lingers and job.id not in stripes:
                stripes.give_way()
        step_tokens = sum(end - job.computed for job, end in batch.items())
        for job, end in batch.items():
            if job.id in self.transfers.leases.growing_requests:
                announcer = stripes if job.id in stripes else self.transfers.leases
                announcer.announce(job.id, end, [job.blocks], step_tokens)
        for instruction in self.transfers.plan_step():
            match instruction:
                case Grant():
                    self.exports.grant(self.host.now, instruction)
                case Vouch():
                    self.exports.vouch(instruction.lease_id)
                case Revoke():
                    self.exports.revoke(instruction.lease_id)
                case Begin():
                    self.pulls.begin(self.host.now, instruction)
                case Order():
                    self.pulls.order(instruction)
                case Stop():
                    self.pulls.stop(instruction.transfer_id)
        self.start_fetches()
        self._report()

    def _finish_step(self, batch):
        for result in self.pulls.take_results(self.host.now):
            kept_tokens = self.transfers.loads.record(result)
            if isinstance(result, Settled) and result.is_synchronous:
                self._confirm(is_right=kept_tokens > 0)
            elif isinstance(result, Settled):
                self._settle(self.jobs.get(result.request_id), result.missing_block_ids)
        for job, end in batch.items():
            job.computed = end
            if end == job.text.tokens and not job.aborted:
                self._emit_token(job)
        self._report()

    def _confirm(self, is_right):
        job, self.unconfirmed = self.unconfirmed, None
        reading = self._running_reads[job.ticket.load_id]
        require(not reading, "2: a read wrote to blocks that were given back, or still could")
        job.loading = False
        self.world.outcomes["stripe confirmed" if is_right else "stripe spoilt"] += 1
        if is_right:
            require(self._is_right(job, len(job.blocks)), "1: the prefix cache took the wrong KV")
            self.pool.enter(job.text, job.blocks, job.text.tokens)
        self.transfers.stripes.settle(is_right=is_right)

    def _settle(self, job, missing):
        require(job and job.loading, "8: vLLM would assert on a load reported twice")
        reading = self._running_reads[job.ticket.load_id]
        require(not reading, "2: a read wrote to blocks that were given back, or still could")
        job.loading = False
        job.computed = job.blocks.index(missing[0]) * BLOCK if missing else job.load_end
        require(job.computed == job.delivered, "5: kept something other than what had arrived")
        self.pool.enter(job.text, job.blocks, job.computed)
        if missing and not job.aborted:
            self.world.recomputed.add((job.ticket.load_id, self.description.ranks[0].address))

    def _emit_token(self, job):
        is_right = job.waits_for_layers or self._is_right(job, len(job.blocks))
        require(is_right, "1: a token came from the wrong KV")  # Nobody uses a stripe's token.
        job.outputs -= 1
        if not job.outputs:
            self.transfers.request_finished(job.id)
            self._drop(job)
            job.on_end(200)

    def _drop(self, job):
        self.pool.unpin(job.blocks[::-1])
        del self.jobs[job.id]
        if job.computed == job.text.tokens and not (job.ticket and job.ticket.lease_id):
            self.answered.append(job.text)

    def _report_keys(self, complete=False):
        if complete or self.pool.cached_keys.has_news:
            update = self.pool.cached_keys.take_update(complete=complete)
            self.keys = {*update.stored, *(() if complete else self.keys - {*update.evicted})}
            self._send(pb.Report(cache=update))

    def _report(self):
        self._report_keys()
        for report in self.transfers.take_reports():
            self.world.admitted.add(report.chunk_announced.transfer_id)
            lease, load = report.lease_ended.failure, report.load_finished.failure
            self.world.outcomes["lease lapsed"] += lease.reason == types.FAILURE_REASON_LEASE_LAPSED
            self.world.outcomes["load lapsed"] += "nobody renewed" in load.detail
            self._send(report)
