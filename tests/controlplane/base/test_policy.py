"""Each field's one declaration, and what is derived from it."""

from dataclasses import asdict

import pytest

from kvrelay.v1 import admin_pb2 as pb
from kvrelay_controlplane.base.policy import FIELDS, Policy, PolicyError, changes_from_proto

NUMBERS = [f for f in FIELDS.values() if not (f.choices or isinstance(f.default, bool))]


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
