from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core.secrets import HIDDEN, redact, without_secrets
from litrig.datamodules.prepare.sources import suffix_of, url_identity

S3 = "X-Amz-Algorithm=AWS4-HMAC-SHA256&X-Amz-Credential={0}&X-Amz-Date={0}&X-Amz-Expires=60&X-Amz-Signature={0}"
FORMS = {
    "http://{0}@host/a.txt": "http://<hidden>@host/a.txt",
    "https://me:{0}@host:8443/a.txt": "https://<hidden>@host:8443/a.txt",
    "simplecache::ftp://me:{0}@host/a.txt": "simplecache::ftp://<hidden>@host/a.txt",
    "https://host/a.txt?token={0}": "https://host/a.txt?<hidden>",
    "https://host/a.txt?apikey={0}&expiry=2024-01-19": "https://host/a.txt?expiry=2024-01-19&<hidden>",
    "https://host/a.txt?versionId=2&" + S3: "https://host/a.txt?versionId=2&<hidden>",
    "https://host/a.txt?AWSAccessKeyId={0}&Expires={0}&Signature={0}": "https://host/a.txt?<hidden>",
    "https://host/a.txt?Policy={0}&Signature={0}&Key-Pair-Id={0}": "https://host/a.txt?<hidden>",
    "https://host/a.txt?sv=2022-11-02&sp=r&se={0}&sig={0}": "https://host/a.txt?<hidden>",
}
secrets = st.text("abXY09+/=-_", min_size=8, max_size=60).map(lambda text: quote(text, safe=""))


@given(st.sampled_from(sorted(FORMS)), secrets, st.sampled_from(["{}", "Cannot read {}: gone.", "url='{}'", "See {}."]))
def test_a_url_comes_out_the_same_whatever_its_secret(form, secret, sentence):
    url = form.format(secret)
    hidden = sentence.format(FORMS[form])
    assert redact(sentence.format(url)) == hidden
    assert redact(hidden) == hidden
    assert url_identity(url) == FORMS[form]
    assert suffix_of(url) == ".txt"


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/me/data@main/a?.txt",
        "abfs://container@account.dfs.core.windows.net/a.txt",
        "https://host/a.csv?key=AAPL&max_tokens=5&tokenizer=bpe&expires=2025",
        "Did you mean --model.lr? token=3",
    ],
)
def test_what_is_no_secret_stays(text):
    assert redact(text) == text


@pytest.mark.parametrize("url", ["https://host/download?token=0123456789", "https://host/prices.csv?token=BTC"])
def test_a_token_that_may_pick_the_file_is_part_of_the_data(url):
    assert url_identity(url) == url


def test_settings_are_copied_only_where_they_hold_a_secret():
    settings = {"a": {"token": "[MASK]", "password": ""}, "b": ({"token": "0123456789"}, "http://x@host/")}
    hidden = without_secrets(settings)
    assert hidden["a"] is settings["a"]
    assert hidden["b"] == ({"token": HIDDEN}, "http://<hidden>@host/")
    assert settings["b"][0] == {"token": "0123456789"}
