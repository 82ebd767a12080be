"""Keeping passwords and API keys out of results, reports and messages.

A secret is known by its setting's name, as in `logger.api_key`, or by its form, as with a password in a URL. An error
message can repeat the bare value, so this process also remembers each secret that it has seen in a job's settings.
"""

import logging
import re
from typing import Any

MASK = "***"

_SECRET_NAME = re.compile(
    r"secrets?(_|$)|pass(word|wd|phrase)|credential|(api|access|private)_?key|connection_?string|webhook"
    r"|(^|_)(auth|authorization|bearer|cookie|dsn|pass|pat|pwd|sas|sig|signature)$"
)
_KEY_OR_TOKEN = re.compile(r"(key|token)$")
# These names end in "key" or "token", but mean a dict's key or a vocabulary's token.
_HARMLESS_NAME = re.compile(
    r"(^|_)(batch|column|feature|full|group|image|input|label|loss|mask|metric|monitor|output|sort|target|text)_key$"
    r"|(^|_)(blank|bos|class|cls|end|eos|mask|pad|padding|per|sep|special|start|stop|unk|unknown)_token$"
)
_HARMLESS_VALUE = re.compile(r"true|false|null|none|", re.IGNORECASE)
_SMALL_NUMBER = re.compile(r"-?[\d.]{1,5}")

_NAME = re.compile(r"""(?<![\w.-])([\w.-]+)["']?(?:=|: ?)(?!//)""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|\[[^]]*\]|\{[^}]*\}|(?:(?:Bearer|Basic) )?[^\s,;&"'})\]]*""")
_SECRET_FORMS = (
    re.compile(r"://[^\s/:@]*:(?P<secret>[^\s/]+)@"),
    re.compile(r"https?://(?P<secret>[^\s/:@]+)@"),
    re.compile(r"\bBearer (?P<secret>[\w.~+/=-]+)"),
    # Hugging Face, GitHub, OpenAI and others, GitLab, Slack, Weights & Biases, AWS, Google, and a JSON web token
    re.compile(r"\b(?P<secret>(hf_|gh[opsu]_)[A-Za-z\d]{20,}|(github_pat_|sk-|glpat-|xox[abp]-|wandb_v1_)[\w-]{16,})"),
    re.compile(r"\b(?P<secret>A[KS]IA[A-Z\d]{16}|AIza[\w-]{35}|eyJ[\w-]+\.[\w-]+\.[\w-]+)"),
)
_SHORTEST_REMEMBERED = 6  # Shorter text would be found in many harmless words.

_remembered: set[str] = set()


def remember(settings: Any, name: str = "") -> None:
    """Note the secrets in a nest of settings, so that they are masked wherever they turn up."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            remember(value, f"{name}.{key}")
    elif isinstance(settings, list):
        for value in settings:
            remember(value, name)
    else:
        text = str(settings)
        found = [text] if _is_secret(name, text) else [text[start:stop] for start, stop in _secret_spans(text)]
        unquoted = (secret.strip("'\"") for secret in found)
        _remembered.update(secret for secret in unquoted if len(secret) >= _SHORTEST_REMEMBERED)


def mask_settings(settings: Any, name: str = "") -> Any:
    """A copy of a nest of settings, without its secrets."""
    if isinstance(settings, dict):
        return {key: mask_settings(value, f"{name}.{key}") for key, value in settings.items()}
    if isinstance(settings, list):
        return [mask_settings(value, name) for value in settings]
    if _is_secret(name, str(settings)):
        return MASK
    return mask(settings) if isinstance(settings, str) else settings


def mask(text: str) -> str:
    for secret in sorted(_remembered, key=len, reverse=True):
        text = text.replace(secret, MASK)
    parts = []
    position = 0
    for start, stop in sorted(_secret_spans(text)):
        if start >= position:
            parts += [text[position:start], MASK]
        position = max(position, stop)
    return "".join([*parts, text[position:]])


def mask_record(record: logging.LogRecord) -> bool:
    """A filter for a logger."""
    record.msg = mask(record.getMessage())
    record.args = ()
    return True


def _secret_spans(text: str) -> list[tuple[int, int]]:
    spans = [found.span("secret") for form in _SECRET_FORMS for found in form.finditer(text)]
    for name in _NAME.finditer(text):
        value = _VALUE.match(text, name.end())
        if value and _is_secret(name[1], value[0]):
            spans.append(value.span())
    return spans


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
    if _HARMLESS_VALUE.fullmatch(value):
        return False
    if _SECRET_NAME.search(words):
        return True
    return bool(_KEY_OR_TOKEN.search(words) and not _HARMLESS_NAME.search(words) and not _SMALL_NUMBER.fullmatch(value))
