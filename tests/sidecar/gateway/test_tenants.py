import pytest

from kvrelay_core.credentials import API_KEY, TENANTS_FILE, Token
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.gateway.tenants import Tenants
from tests.sidecar.rig import PROMPT

LISTING = """\ufeff
search:\r
  keys: [sesame, 0123]\r
  weight: 3\r
  max_requests: 8\r
legal: {keys: [apart], own_cache: true}
"""


@pytest.fixture
def file(tmp_path, monkeypatch):
    (file := tmp_path / "tenants.yaml").write_text(LISTING)
    monkeypatch.setenv(TENANTS_FILE, str(file))
    return file


def key(text):
    return {"Authorization": f"Bearer {text}"}


async def test_a_key_names_its_tenant_to_the_control_plane_and_the_file_may_change(
    rig, file, monkeypatch
):
    monkeypatch.setenv(API_KEY, "plain")
    (d,) = await rig.start("d")

    async def statuses(*keys):
        return [(await d.post(PROMPT, headers=key(each))).status for each in keys]

    assert await statuses("sesame", "0123", "plain", "new", "") == [200, 200, 200, 401, 401]
    file.write_text("search: {keys: [new]}\ndefault: {weight: 2}")
    assert await statuses("sesame", "new", "plain") == [401, 200, 200]
    file.write_text("search: {keys: [new")
    assert await statuses("new") == [200]
    told = [
        (p.tenant.name, p.tenant.weight, p.tenant.max_requests) for p in rig.control.got("pair")
    ]
    assert told == [
        *[("search", 3, 8)] * 2,
        *[("default", 1, 0), ("search", 1, 0), ("default", 2, 0), ("search", 1, 0)],
    ]


async def test_no_client_can_send_the_salt_of_another_tenants_cache(rig, file):
    (d,) = await rig.start("d")

    async def salt(name, **body):
        await d.post(PROMPT | body, headers=key(name))
        return d.engine.seen[-1].body.get("cache_salt")

    own = await salt("apart")
    assert own and own == await salt("apart", cache_salt=None) and await salt("sesame") is None
    others = [await salt(name, cache_salt=own) for name in ("sesame", "apart")]
    assert len({own, *others}) == 3
    assert await salt("apart", cache_salt=5) == 5
    unsalted = [await d.post({}, "/cohere/v2/chat", headers=key(it)) for it in ("apart", "sesame")]
    assert [result.status for result in unsalted] == [400, 200]


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("a: {keys: [sesame", "not YAML at line 1"),
        ("- sesame", "must map"),
        ("a: {keys: sesame}", "the tenant a: Expected `array`"),
        ("a: {key: [sesame]}", "unknown field `key`"),
        ("a: {keys: [sesame], weight: 0}", "weight"),
        ("a: {keys: [open sesame]}", "printable ASCII"),
        ("a: {keys: [sesame]}\nb: {keys: [sesame]}", "a and b share a key"),
    ],
)
def test_a_bad_file_is_explained_without_its_keys(file, text, says):
    file.write_text(text)
    with pytest.raises(SetupError, match=says) as refusal:
        Tenants.from_env(Token())
    assert "sesame" not in str(refusal.value)
