"""Remove home paths, user and host names, and secrets from text that will be published.

A name is replaced wherever it stands as a word, unless it is generic ("root") or is also a term that reports and
reproducers use ("hang", "max"). Those are replaced only where they can be nothing but a name, as in `root@vm`.
"""

from __future__ import annotations

import builtins
import functools
import getpass
import hashlib
import keyword
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from typing import get_args

from workbench.results import records

SECRET = "<redacted>"

# Accounts and hosts that say nothing about their owner.
_GENERIC = frozenset(
    {
        "admin", "android", "app", "build", "cuda", "data", "debian", "default", "desktop", "dev", "docker", "fedora",
        "gpu", "guest", "home", "host", "intel", "jovyan", "jupyter", "laptop", "linux", "local", "localhost", "main",
        "mesa", "model", "models", "nobody", "node", "nvidia", "python", "pytorch", "root", "runner", "server", "shell",
        "test", "tests", "torch", "ubuntu", "user", "vm", "work", "workbench", "worker",
    }
)  # fmt: skip

# The terms that `_terms` cannot get from the records, Python or torch: engines, vendors, and the values of switches.
_OTHER_TERMS = (
    "adreno aten decoder diffusers disabled eager enabled encoder executorch inductor lavapipe litert llama llvmpipe "
    "mali metal ncnn numerics onnx onnxruntime openvino qwen required smolvlm torchao transformers triton vision "
    "vulkan webgpu xnnpack"
)

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:\w*(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|(?:API|ACCESS|LICEN[CS]E)KEY|LICEN[CS]E)|CREDENTIALS?)(?:_|$)"
    r"|_(?:PASS|PWD|KEY|PAT|AUTH|COOKIE|JWT|DSN|LIC|ACTIVATION_CODE)(?:_|$)"
)
# A model's settings use many of those words for other things (eos_token, output_key, fuse_pass), so fewer count there.
_SECRET_SETTING = re.compile(
    r"(?:^|_)(?:(?:hf|api|auth|access)?token|secret|password|passwd|pwd|passphrase|credentials?|licen[cs]e|auth"
    r"|authorization|cookie|jwt|(?:api|access|secret|private|licen[cs]e|auth|account|hf|(?:en|de)cryption)_?key)$"
)
_VOCABULARY = re.compile(r"(?:^|_)(?:[be]o[st]|pad|unk|sep|cls|mask|image|video|audio|start|stop|end|special)_token$")
_NO_SECRET = re.compile(r"-?\d{0,5}|true|false|none", re.IGNORECASE)
_TOKENS = re.compile(
    r"(?<![A-Za-z0-9])(?:"
    r"(?:hf|api_org|npm|gh[pousr])_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|(?:sk|glpat|pypi|xox[abeprs])-(?=[\w-]*[A-Z0-9])[\w-]{20,}"
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)"
)
# In each, the first group stays and the rest is the secret.
_LABELLED = re.compile(
    r"(://)[^\s/'\"<>]+(?=@)"
    r"|(\bBearer |\bAuthorization: (?:Basic|[Tt]oken) )[\w.~+/=-]{12,}"
    r"|([?&](?i:(?:[\w-]{1,30}[_-])?(?:token|key|sig|signature|credential|password))=)[^\s&'\"<>]+"
    r"|((?:password|passwd|api_key|access_token|auth_token)=)[^\s&,'\"<>()]+"
    r"|((?:token|secret|password|api_key)=['\"]?)(?=[\w.+/-]*\d)[\w.+/-]{16,}"
)
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_ASSIGNMENT = re.compile(rf"""\b([A-Z][A-Z0-9_]+)(=|['"]: (?=['"])|['"]\] = (?=['"]))({_QUOTED}|[^\s,'"`]+)""")
# A name in lower case must stand as a setting or an option of a SPEC does, or be given text: `token=token` is code.
_SETTING = re.compile(
    rf"""((?:(?<=,)|(?<=env\.)|(?<=--set )|(?<=--set ')|(?<=--param )|(?<=--param '))\w+)(=)({_QUOTED}|[^\s,'"`]+)"""
)
_KEYWORD = re.compile(rf"""\b(\w+)( ?= ?|['"]: ?|['"]\] = )({_QUOTED})""")
# The other machine, as a SPEC, a Python call and a reproducer name it.
_OTHER_MACHINES = re.compile(
    r"""([,(] ?(?:host|serial)=['"]?|"(?:RUNNER_HOST|ANDROID_SERIAL)", ['"])"""
    r"(?!localhost\b|127\.0\.0\.1\b)(\w[\w.@:-]*\w)"
)
_OTHER_HOMES = re.compile(r"(/home/|/Users/|\b[A-Za-z]:\\+Users\\+)\w[\w.-]*(?<!\.)")


def is_secret_name(name: str) -> bool:
    """Does a variable of this name usually hold a secret? HF_TOKEN does; TOKENIZERS_PARALLELISM does not."""
    return _SECRET_NAME.search(name.upper()) is not None


def remember_secrets(*given: Mapping[str, object]) -> None:
    """From now on, hide the secret ones among these settings, options or variables wherever their values appear.

    A case or an engine may repeat one anywhere, such as in an error, with no name beside it.
    """
    global _current
    found = {text for values in given for text in _secrets_in("", values) if _is_findable(text)}
    # It may also be written inside Python's quotes, or a shell's.
    spellings = {one for text in found for one in (text, repr(text)[1:-1], text.replace("'", "'\"'\"'"))}
    if not spellings <= _remembered:
        _remembered.update(spellings)
        _current = (None, str)


def without_secrets(settings: Mapping[str, object]) -> dict[str, object]:
    """The settings, with each one that is or holds a secret replaced whole."""
    return {name: SECRET if any(_secrets_in(name, value)) else value for name, value in settings.items()}


def redact(text: str) -> str:
    """`text` as it may be published. Redacting it again changes nothing."""
    global _current
    # Copying os.environ costs more than redacting a short string does; comparing the dict behind it costs little.
    variables = getattr(os.environ, "_data", os.environ)
    seen, redactor = _current
    if seen != variables:
        redactor = functools.lru_cache(maxsize=4096)(_redactor())
        _current = dict(variables), redactor
    return redactor(text)


_current: tuple[dict | None, Callable[[str], str]] = (None, str)
_remembered: set[str] = set()


def _is_secret(name: str, value: str) -> bool:
    """Names in capitals are variables. The rest are settings, in snake or camel case."""
    name = name.removeprefix("env.")
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])|[-.]", "_", name).lower()
    is_named = is_secret_name(name) if name.isupper() else _SECRET_SETTING.search(snake)
    return bool(is_named) and not _VOCABULARY.search(snake) and not _NO_SECRET.fullmatch(value)


def _secrets_in(name: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _secrets_in(name if _is_secret(name, str(item)) else str(key), item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(name, item)
    elif isinstance(value, str | int) and _is_secret(name, str(value)):
        yield str(value)


def _redactor() -> Callable[[str], str]:
    secrets = sorted(_secret_values() | _remembered, key=len, reverse=True)
    rules = [*_home_rules(), *_name_rules()]

    def apply(text: str) -> str:
        for secret in secrets:
            text = text.replace(secret, SECRET)
        text = _TOKENS.sub(SECRET, text)
        text = _LABELLED.sub(lambda match: match[match.lastindex or 0] + SECRET, text)
        for pattern in (_ASSIGNMENT, _SETTING, _KEYWORD):
            text = pattern.sub(_hide_value, text)
        text = _OTHER_MACHINES.sub(_hide_machine, text)
        for needle, pattern, replacement in rules:
            if needle in text.lower():
                text = pattern.sub(replacement, text)
        return _OTHER_HOMES.sub(r"\1<user>", text)

    return apply


def _hide_value(match: re.Match[str]) -> str:
    name, sign, value = match.groups()
    bare = value.strip("'\"")
    # The text of an innocent name may hold a secret one, as in backend="cuda,token='abc'".
    return name + sign + (value.replace(bare, SECRET) if _is_secret(name, bare) else match.re.sub(_hide_value, value))


def _hide_machine(match: re.Match[str]) -> str:
    # Two machines must keep two labels. Four digits are too few to confirm a guess at a name.
    return f"{match[1]}<machine-{hashlib.sha256(match[2].encode()).hexdigest()[:4]}>"


def _secret_values() -> set[str]:
    return {value for name, value in os.environ.items() if is_secret_name(name) and _is_findable(value)}


def _is_findable(secret: str) -> bool:
    # A very short value turns up by chance, inside hashes and numbers. A path says where a secret is, not what it is.
    return (
        len(secret) >= (8 if re.fullmatch(r"[0-9a-f.]+", secret) else 6)
        and not (os.path.isabs(secret) and os.path.exists(secret))
        and not _is_ordinary(secret)
        and secret not in SECRET
    )


def _home_rules() -> list[tuple[str, re.Pattern[str], str]]:
    home = os.path.expanduser("~")
    spellings = {home, os.path.realpath(home), home.replace("\\", "/"), home.replace("\\", "\\\\")}
    homes = sorted((path.rstrip("/\\") for path in spellings if os.path.isabs(path)), key=len, reverse=True)
    start = r"(?:(?<![\w.~>)}-])|(?<=-[IL])|(?<=\\n))"
    end = r"(?![\w-]|\.\w)"
    return [(path.lower(), re.compile(start + re.escape(path) + end), "~") for path in homes if len(path) > 2]


def _name_rules() -> list[tuple[str, re.Pattern[str], str]]:
    host = socket.gethostname()
    hosts = {host, host.partition(".")[0]} - {"", "localhost", "localhost.localdomain"}
    users = {os.environ.get(name, "") for name in ("USER", "LOGNAME", "USERNAME", "SUDO_USER")} | {_account()}
    names = [(name, "<host>") for name in hosts] + [(name, "<user>") for name in users if name]
    rules = []
    for name, label in sorted(names, key=lambda pair: (-len(pair[0]), pair)):
        word = re.escape(name)
        if label == "<host>":
            places = [rf"(?:(?<=[\w>]@)|(?<=://)|(?<=\bhost=)|(?<=\bHOSTNAME=)){word}(?![\w-]|\.\w)"]
        else:
            places = [
                rf"(?<![\w.<-]){word}(?=@[\w<])",
                rf"(?:(?<=pytest-of-)|(?<=torchinductor_)|(?<=\buser=)|(?<=\bLOGNAME=)){word}(?![\w-])",
            ]
        if not _is_ordinary(name):
            places.append(rf"(?<![A-Za-z0-9<])(?<!aten\.){word}(?![A-Za-z0-9])")
        elif name.lower() not in _GENERIC:
            places.append(rf"(?<=/){word}(?=/)")
        rules.append((name.lower(), re.compile("|".join(places), re.IGNORECASE), label))
    return rules


def _account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError, ImportError):  # a container's user id may have no name
        return ""


def _is_ordinary(name: str) -> bool:
    """Could `name` be meant as something else? A short word or number turns up by chance, and "hang" is a fault."""
    name = name.lower()
    return len(name) < 4 or name in _GENERIC or (name.isdigit() and len(name) < 8) or name in _terms()


@functools.cache
def _terms() -> frozenset[str]:
    """The words that reports and reproducers are made of. Replacing one would garble a finding or break a script."""
    import torch

    names = [_OTHER_TERMS, *keyword.kwlist, *dir(builtins), *torch.__all__, *dir(torch.nn), *dir(torch.nn.functional)]
    for record in get_args(records.Record):
        names += [record.__name__, *record.__dataclass_fields__]
    for choices in (records.Verdict, records.Kind, records.Answer, records.Status, records.Party):
        names += get_args(choices)
    return frozenset(re.findall("[a-z0-9]+", " ".join(names).lower()))
