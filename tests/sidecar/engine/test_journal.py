from kvrelay.v1.connector_pb2 import (
    ChunkAnnounced,
    ChunkArrived,
    Holdings,
    LoadFinished,
    LoadWaiting,
    Report,
)
from kvrelay_sidecar.engine.journal import Journal

ANNOUNCED = Report(chunk_announced=ChunkAnnounced(transfer_id="u", lease_id="l"))
WAITING = Report(load_waiting=LoadWaiting(transfer_id="t"))


def test_the_journal_keeps_what_is_held_and_what_has_just_ended():
    journal, finished = Journal(), Report(load_finished=LoadFinished(transfer_id="t"))
    for now, report in enumerate([ANNOUNCED, WAITING, finished]):
        journal.record(now, report)
    journal.record(9, Report(holdings=Holdings(lease_ids=["l"])))
    journal.forget_before(1)
    assert list(journal.replay(9)) == [ANNOUNCED, WAITING, finished]
    journal.forget_before(5)
    assert list(journal.replay(9)) == [ANNOUNCED]
    journal.forget("l")
    journal.record(9, Report(chunk_arrived=ChunkArrived(transfer_id="v", elapsed_ms=40)))
    assert [report.chunk_arrived.elapsed_ms for report in journal.replay(11)] == [2040]
