"""Each field's one declaration, and what is derived from it."""

from dataclasses import asdict, astuple

import pytest

from kvrelay.v1 import admin_pb2 as pb
from kvrelay_controlplane.base.policy import FIELDS, Policy, PolicyError, changes_from_proto

NUMBERS = [f for f in FIELDS.values() if not (f.choices or isinstance(f.default, bool | str))]


def test_the_policy_has_every_field_of_its_message():
    assert list(FIELDS) == list(pb.Policy.DESCRIPTOR.fields_by_name)


def test_every_field_survives_its_message():
    assert changes_from_proto(Policy().to_proto(), FIELDS) == asdict(Policy())


@pytest.mark.parametrize("field", NUMBERS, ids=lambda field: field.name)
def test_every_number_has_a_range_that_is_enforced(field):
    least, most = field.spec.range
    for value in (least, most):
        field.check(value)
    for value in (least - 1, most + 1, float("nan")):
        with pytest.raises(PolicyError, match=f"{field.name} must be from"):
            Policy(**{field.name: value})


@pytest.mark.parametrize(
    "text", ["org/a=b=2s/50ms,c=/0", " org/a=b = 2S / 50 ms ,\r\n c=/0, ", "c=/0,org/a=b=2/.05"]
)
def test_a_models_objectives_override_only_what_they_name(text):
    policy = Policy(first_token_objective=9, token_gap_objective=1, model_objectives=text)
    found = [astuple(policy.objectives([name])) for name in ("org/a=b", "c", "C")]
    assert found == [(2, 0.05), (9, 0), (9, 1)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("chat", "'chat' is not MODEL=FIRST_TOKEN/TOKEN_GAP"),
        ("chat=2s", "is not MODEL="),
        ("=2s/1s", "is not MODEL="),
        ("chat=soon/1s", "'soon' is not a duration"),
        ("chat=-1/1s", "'-1' is not a duration"),
        ("chat=1/1,chat=2/2", "'chat' is named twice"),
        ("chat=99999m/1", "over 86400 s"),
        ("c" * 9000, "at most 8192 characters"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_objectives_are_refused_by_name(text, complaint):
    with pytest.raises(PolicyError, match=f"model_objectives: .*{complaint}"):
        Policy(model_objectives=text)
