"""Makes untrusted text safe to store: masks credentials, and replaces characters that a database refuses."""

import re
from functools import cache
from typing import Any

MASK = "REDACTED"  # a word, so that a script still parses
SHORTEST_CREDENTIAL = 8
UNSTORABLE = re.compile("[\0\ud800-\udfff]")  # PostgreSQL refuses NUL; both databases refuse surrogates
# Some patterns take quadratic time, so the text is searched in chunks of a few lines.
CHUNK = re.compile(r".{1,2000}(?:\n|\Z)|.{1,2000}\s|.{1,2000}", re.DOTALL)
# detect-secrets matches only a private key's first line, so this matches its body.
PRIVATE_KEY = re.compile(
    r"(?<=PRIVATE KEY-----).{1,8000}?(?=-----(?:END|BEGIN))|(?<=PRIVATE KEY-----)[\w+/=\s\\]+", re.DOTALL
)
KEY_LINE = re.compile(r"(?<!\\)[A-Za-z0-9+/=]{16,}")
ASSIGNED = r"[\"'\]]{0,2}(?: ?: ?str)?(?: {0,8}[=:,] {0,8}| )"  # also `setdefault("KEY", ...` and `--key ...`
# Credentials that are common in ML bug reports and that detect-secrets misses.
# If a pattern has a group named `secret`, only that group is masked.
FURTHER_PATTERNS = (
    r"(?:hf|api_org)_[A-Za-z0-9]{30,}",
    r"hf_(?:oauth|jwt)_[\w.-]{20,}",
    r"github_pat_\w{22,}",
    r"sk-(?:ant|proj|svcacct|or)-[\w-]{20,}",
    r"\b(?:sk-|gsk_|r8_|xai-)[A-Za-z0-9]{32,}",
    r"\b(?:nvapi-|wandb_v1_)[\w-]{20,}",
    r"AIza[\w-]{35}",
    rf"(?i:token|secret|password|key|wandb login(?: --relogin)?){ASSIGNED}[\"']?"
    r"(?P<secret>(?=[A-Za-z]{0,99}[0-9])(?=[0-9]{0,99}[A-Za-z])[A-Za-z0-9]{32,}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})(?![\w(.\[])",
    # A password can look like anything, so it is recognised by the name that comes before it.
    rf"(?i:passw(?:or)?d){ASSIGNED}[\"'](?P<secret>[^\"'\s]{{8,200}})[\"']",
    r"(?:PASSWORD|--password)=(?P<secret>[^\"'\s$(\[]{8,200})(?!\S)",
    r"Bearer (?P<secret>[\w.~+/-]{20,})",
    r"Authorization[\"'\]]{0,2} ?[=:] ?[\"']?(?:Basic|[Tt]oken) (?P<secret>[\w+/=-]{12,})",
    r"[?&](?:sig|Signature|X-Amz-Signature|X-Goog-Signature|token|access_token)=(?P<secret>[\w%+/=.~-]{16,})",
)
REST_OF_TOKEN = r"[\w-]*"
# These fields hold a file in base64. They are not masked, because any match in them is a coincidence.
BINARY_FIELDS = {"trace"}
BASE64 = re.compile(r"[A-Za-z0-9+/]*+={0,2}")


def encodable(text: str) -> str:
    """Replace the characters that a database refuses. This masks no credentials, so it is fast."""
    return UNSTORABLE.sub("\ufffd", text)


def storable(text: str) -> str:
    """Return the text with credentials masked, and with characters that a database refuses replaced.

    The result is never longer than the input, so it still meets any length limit that was checked earlier.
    """
    text = encodable(text)
    if len(text) < SHORTEST_CREDENTIAL:
        return text
    text = PRIVATE_KEY.sub(lambda key: KEY_LINE.sub(MASK, key[0]), text)
    return CHUNK.sub(lambda chunk: _mask_chunk(chunk[0]), text)


def storable_json(value: Any) -> Any:
    """Apply `storable` to every string in a JSON value, including the keys."""
    clean = cache(storable)  # trials repeat each other's logs

    def walk(part: Any) -> Any:
        if isinstance(part, dict):
            return {walk(key): item if _is_binary(key, item) else walk(item) for key, item in part.items()}
        if isinstance(part, list | tuple):
            return [walk(item) for item in part]
        return clean(part) if isinstance(part, str) else part

    return walk(value)


def _is_binary(key: object, value: object) -> bool:
    return key in BINARY_FIELDS and isinstance(value, str) and BASE64.fullmatch(value) is not None


def _mask_chunk(text: str) -> str:
    for pattern, group in _patterns():
        for match in reversed(list(pattern.finditer(text))):
            start, end = match.span(group)
            text = text[:start] + MASK[: end - start] + text[end:]
    return text


@cache
def _patterns() -> list[tuple[re.Pattern[str], int | str]]:
    """Return the patterns of credentials, each with the regex group to mask.

    Detectors that rely on entropy or a short prefix are left out, because they would corrupt scripts.
    """
    from detect_secrets.plugins import (
        aws,
        azure_storage_key,
        basic_auth,
        github_token,
        gitlab_token,
        jwt,
        mailchimp,
        npm,
        openai,
        pypi_token,
        sendgrid,
        slack,
        square_oauth,
        stripe,
        telegram_token,
    )

    tokens = [
        aws.AWSKeyDetector.denylist[0],
        *azure_storage_key.AzureStorageKeyDetector.denylist,
        *github_token.GitHubTokenDetector.denylist,
        *gitlab_token.GitLabTokenDetector.denylist,
        *(re.compile(rf"\b{token.pattern}") for token in jwt.JwtTokenDetector.denylist),  # not `keyJoin.x`
        *mailchimp.MailchimpDetector.denylist,
        *openai.OpenAIDetector.denylist,
        *pypi_token.PypiTokenDetector.denylist,
        *sendgrid.SendGridDetector.denylist,
        *slack.SlackDetector.denylist,
        *square_oauth.SquareOAuthDetector.denylist,
        *stripe.StripeDetector.denylist,
        *telegram_token.TelegramBotTokenDetector.denylist,
    ]
    in_context = [
        *aws.AWSKeyDetector.denylist[1:],
        *basic_auth.BasicAuthDetector.denylist,
        *npm.NpmDetector.denylist,
    ]
    further = map(re.compile, FURTHER_PATTERNS)
    return [
        # A detector may match only the start of a token, so mask the rest of it too.
        *((re.compile(token.pattern + REST_OF_TOKEN, token.flags), 0) for token in tokens),
        *((pattern, 1) for pattern in in_context),
        *((pattern, "secret" if pattern.groups else 0) for pattern in further),
    ]
