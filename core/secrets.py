"""Keeps tokens and keys out of configs, logs and checkpoints."""

import copy
import os
import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_VARIABLES = (
    *("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY"),
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_TOKEN"),
)
#: A shorter value may well be an ordinary word.
_MIN_SECRET_LENGTH = 8
_SECRET_IN_TEXT = re.compile(
    r"""
    \bhf_[A-Za-z0-9]{20,}                               # a Hugging Face token
    | (?<=://)[^/\s:@"]*:[^/\s"]+(?=@)                  # user:password in any URL
    | (?:(?<=http://)|(?<=https://))[^/\s?"]+(?=@)      # a lone token; in abfs:// and ssh:// that is a name
    """,
    re.VERBOSE | re.IGNORECASE,
)
#: Matches the name of a setting whose value is a credential.
_SECRET_NAME = re.compile(r"^((hf|hub|api|auth|use_auth|access)_)?token$|api_?key|password|secret", re.IGNORECASE)
#: Matches a vocabulary's special token, such as [MASK] or <|endoftext|>, which a setting named token may also hold.
_SPECIAL_TOKEN = re.compile(r"\[\w+\]|<[\w|/]+>")

#: Matches a URL's query, without the punctuation of a sentence around it. Some errors quote a URL without its host.
_QUERY = re.compile(rf"""\?([\w.%-]+[=&](?:{HIDDEN}|[^\s"'`<>\\#])*)(?<![.,:;)\]}}])""")
#: The next four match one of a query's parameters, from its start.
_SIGNATURE = re.compile(r"([\w.-]*(signature|hmac)|sig|sign)=", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"([\w.-]*(token|secret|password|passwd|credential|jwt|(api|access|auth|subscription)[_-]?key(_?id)?)"
    r"|auth|authorization|pass|pwd|rlkey|crumb|hdnts)=",
    re.IGNORECASE,
)
#: These names may as well stand for a file or a ticker, so the value decides.
_LIKELY_CREDENTIAL = re.compile(r"(key|code)=([\w+=-]|%3D|%2B){16,}$", re.IGNORECASE)
#: What else changes when a URL is signed again: for S3 and GCS, for CloudFront, and for Azure.
_SIGNING_DETAIL = re.compile(
    r"(x-(amz|goog|oss)-[\w-]*|googleaccessid|expires?|expiry|exp|policy|key-?pair-id|keyname|hash-algorithm"
    r"|s(v|s|rt|r|p|t|e|i|ip|pr|dd|es|cid|aoid|uoid|duoid)|sk(oid|tid|t|e|s|v|dutid))=",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    """Hides the environment's credentials in a text, and anything else that looks like one.

    A URL comes out the same whichever token or signature it had, so that a renewed one is no changed setting.
    """
    text = _SECRET_IN_TEXT.sub(HIDDEN, text)
    text = _QUERY.sub(_redact_query, text)
    for variable in _SECRET_VARIABLES:
        value = os.environ.get(variable, "")
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, HIDDEN)
    return text


def _redact_query(query: re.Match[str]) -> str:
    """Keeps the parameters that say which data is meant, and puts one mark in place of all others."""
    parameters = query[1].split("&")
    kept = [parameter for parameter in parameters if not _is_secret_parameter(parameter)]
    if kept == parameters:
        return query[0]
    if any(map(_SIGNATURE.match, parameters)):
        kept = [parameter for parameter in kept if not _SIGNING_DETAIL.match(parameter)]
    return "?" + "&".join([*kept, HIDDEN])


def _is_secret_parameter(parameter: str) -> bool:
    patterns = (_SIGNATURE, _CREDENTIAL, _LIKELY_CREDENTIAL)
    return parameter == HIDDEN or any(pattern.match(parameter) for pattern in patterns)


def has_doubtful_secret(url: str) -> bool:
    """Returns whether a hidden parameter is so short that it may say which data is meant, as ``?token=BTC`` does."""
    secrets = filter(_is_secret_parameter, url.partition("?")[2].split("&"))
    return any(len(secret.partition("=")[2]) < _MIN_SECRET_LENGTH for secret in secrets if secret != HIDDEN)


def without_credentials(url: str) -> str:
    """Returns a URL as it would be if it needed no credentials."""
    return re.sub(rf"[?&]{HIDDEN}|{HIDDEN}@", "", redact(url))


def without_secrets(value: Any, name: object = "") -> Any:
    """Returns nested dicts and lists with their credentials hidden. ``name`` is the key that holds ``value``.

    It copies only the containers that hold a credential, so the result is ``value`` itself if there is none.
    """
    if isinstance(value, str):
        is_credential = _SECRET_NAME.search(str(name)) and not _SPECIAL_TOKEN.fullmatch(value)
        hidden = HIDDEN if is_credential and value else redact(value)
        return value if hidden == value else hidden
    if isinstance(value, list | tuple):
        items = [without_secrets(item, name) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        changes = {key: hidden for key, item in value.items() if (hidden := without_secrets(item, key)) is not item}
        if changes:
            return _updated(value, changes)
    return value


def _updated(original: dict[Any, Any], changes: dict[Any, Any]) -> dict[Any, Any]:
    result = copy.copy(original)
    result.update(changes)
    # The plain form of a dataclass or a Namespace has its items as attributes too.
    attributes = getattr(result, "__dict__", {})
    attributes.update({key: item for key, item in changes.items() if key in attributes})
    return result
