"""Keeps tokens and keys out of configs, logs and checkpoints."""

import os
import re
from typing import Any

HIDDEN = "<hidden>"
_SECRET_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY")
# A shorter value is no credential, and replacing it would garble ordinary text.
_MIN_SECRET_LENGTH = 8
#: Matches a Hugging Face token, or the user:password of a URL.
_SECRET_IN_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)")
#: Matches the name of a setting whose value is a credential.
_SECRET_NAME = re.compile(r"^((hf|hub|api|auth|use_auth|access)_)?token$|api_?key|password|secret", re.IGNORECASE)


def redact(text: str) -> str:
    """Hides the environment's credentials in a text, and anything else that looks like one."""
    for variable in _SECRET_VARIABLES:
        value = os.environ.get(variable, "")
        if len(value) >= _MIN_SECRET_LENGTH:
            text = text.replace(value, HIDDEN)
    return _SECRET_IN_TEXT.sub(HIDDEN, text)


def without_secrets(value: Any, name: object = "") -> Any:
    """Returns a copy of nested settings with their credentials hidden. ``name`` is the key that holds ``value``."""
    if isinstance(value, dict):
        return {key: without_secrets(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, name) for item in value]
    if isinstance(value, str):
        return HIDDEN if _SECRET_NAME.search(str(name)) else redact(value)
    return value
