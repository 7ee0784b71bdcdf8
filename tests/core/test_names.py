from kvrelay.v1 import types_pb2 as types
from kvrelay_core.names import word, words


def test_a_word_drops_only_the_enums_prefix():
    assert word(types.FailureReason.DESCRIPTOR, types.FAILURE_REASON_LINK_FAILED) == "link_failed"


def test_a_value_from_a_newer_release_is_its_number():
    assert word(types.Role.DESCRIPTOR, 99) == "99"


def test_unspecified_is_not_a_choice():
    assert words(types.Overlap.DESCRIPTOR) == {"layer": 1, "chunk": 2, "none": 3}
