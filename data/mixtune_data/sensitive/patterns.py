"""Where a text holds a key, a card or account number, an e-mail address or a telephone number.

Every pattern has bounded repeats, so the time grows with the text. Cheap tests pass over most texts before any runs.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

NOUNS = {
    "keys": "a key or token",
    "cards": "a card number",
    "accounts": "an account number",
    "emails": "an e-mail address",
    "phones": "a telephone number",
}


class Finding(NamedTuple):
    start: int
    end: int
    kind: str


# Between a label and its value, also in Markdown's bold, code and tables.
_AFTER_LABEL = r"""[ "'`*.]{0,4}(?:[:=|]|\b(?:is|at|on)\b)?[ "'`*]{0,4}"""
_MAY_HOLD_KEY = re.compile(r"[\w+/-]{16}", re.ASCII)
_KEY = re.compile(
    r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))("
    r"sk-(?:(?:proj|ant|svcacct|admin|or)-[\w-]{20,300}|[A-Za-z0-9]{32,200})"  # OpenAI, Anthropic
    r"|[sr]k_(?:live|test)_[A-Za-z0-9]{16,200}|whsec_[A-Za-z0-9]{24,100}"  # Stripe
    r"|(?:AKIA|ASIA)[A-Z0-9]{16}\b"
    r"|gh[pousr]_[A-Za-z0-9]{36,255}|github_pat_\w{40,255}|glpat-[\w-]{20,100}"
    r"|(?:hf|npm|gsk)_[A-Za-z0-9]{30,100}|pypi-Ag[\w-]{50,500}"
    r"|xox[abeprs]-[A-Za-z0-9-]{20,200}|hooks\.slack\.com/services/[\w/]{30,100}"
    r"|AIza[\w-]{35}|ya29\.[\w-]{30,500}|SG\.[\w-]{22}\.[\w-]{43}"
    r"|eyJ[\w-]{10,1000}\.eyJ[\w-]{10,5000}\.[\w-]{20,1000}"  # a signed JSON web token
    r")",
    re.ASCII,
)
_NAMED_KEY = re.compile(
    r"(?:(?:api|secret|access|account|private)[ _-]?key|(?:api|access|auth|refresh)[ _-]?token|client[ _-]?secret)"
    r"(?=[^\w.-])" + _AFTER_LABEL + r"([\w+/-]{20,500}={0,2})|Bearer ([\w+/.-]{20,2000}\w={0,2})",
    re.ASCII | re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?=[^.]{0,200}?[A-Za-z0-9+/]{40})"
    r"(?:[\w+/=\s\\:,]|-(?!-)){40,20000}(?:-----END [A-Z ]{0,40}-----)?"
)
_EMAIL_DOMAIN = re.compile(
    r"@(?:[^\W_][\w-]{0,62}\.){1,8}(?!(?:png|jpe?g|gif|svg|webp)\b)[A-Za-z]{2,24}(?![A-Za-z0-9])"
)
_EMAIL_NAME = re.compile(r"[A-Za-z0-9À-ɏ][A-Za-z0-9À-ɏ_.%+'-]{0,63}\Z")

_MAY_HOLD_NUMBER = re.compile(r"[0-9](?:[ .()/\u00a0-]{0,2}[0-9]){6}")
_ALONE, _ENDED = r"(?<![A-Za-z0-9_/+-])(?<![0-9][.,])", r"(?![A-Za-z0-9_]|[.,-][0-9])"
_CARD = re.compile(
    r"(?<![A-Za-z0-9_/+-])(?<![0-9]\.)(?<!\b0,)(?<![0-9]{4} )"  # It may stand between a CSV line's commas.
    r"(?:[2-6][0-9]{13,18}|[2-6][0-9]{3}([ \u00a0.-])(?:[0-9]{4}\1[0-9]{4}\1[0-9]{4}"
    r"|[0-9]{6}\1[0-9]{4,5})(?!\1[0-9]{4}\b))(?![A-Za-z0-9_]|[.-][0-9])"
)
_ISSUED = re.compile(
    r"(4...|5[1-5]..|222[1-9]|22[3-9].|2[3-6]..|27[01].|2720|6011|64[4-9].|65..|62..|352[89]|35[3-8].).{12}"
    r"|3[47].{13}|3(0[0-5]|[68].).{11}"
)
_IBAN = re.compile(r"(?<![A-Za-z0-9])[A-Z]{2}[0-9]{2}(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?(?![A-Za-z0-9])")
_NAMED_ACCOUNT = re.compile(
    r"\b(?:account|acct\.?|routing)[ _]?(?:number|no\.?|#)" + _AFTER_LABEL + r"([0-9](?:[ -]?[0-9]){6,19})\b",
    re.IGNORECASE,
)
_PHONE = re.compile(
    rf"{_ALONE}(?:\+[1-9](?:[ .()\u00a0-]{{0,2}}[0-9]){{8,14}}"
    rf"|(?:1[ .-])?(?:\([2-9][0-9]{{2}}\) ?[0-9]{{3}}[ .-]|[2-9][0-9]{{2}}([.-])[0-9]{{3}}\1)[0-9]{{4}}){_ENDED}"
)
_NAMED_PHONE = re.compile(
    r"\b(?:tel|(?:tele)?phone|telefon|mobile|fax|call(?: me| us)?)(?:[ _](?:number|no))?"
    rf"{_AFTER_LABEL}(\(?[0-9](?:[ .()/-]{{0,2}}[0-9]){{8,13}})\b",
    re.IGNORECASE,
)


def findings(text: str) -> list[Finding]:
    """In order. Of two that overlap, the one that starts first, and else the graver, is given."""
    found: list[Finding] = []
    if _MAY_HOLD_KEY.search(text):
        found += _keys(text)
    if "@" in text:
        found += _emails(text)
    if _MAY_HOLD_NUMBER.search(text):
        found += _numbers(text)
    apart: list[Finding] = []
    for one in sorted(found, key=lambda one: one.start):
        if not apart or one.start >= apart[-1].end:
            apart.append(one)
    return apart


def _keys(text: str) -> Iterator[Finding]:
    for match in _PRIVATE_KEY.finditer(text):
        yield Finding(*match.span(), "keys")
    for match in _KEY.finditer(text):
        if len(set(match[0][-16:])) > 4:  # not sk-xxxxxxxx
            yield Finding(*match.span(), "keys")
    for match in _NAMED_KEY.finditer(text):
        value = match[group := match.lastindex or 0]
        if len(re.findall(r"[A-Za-z][0-9]", value)) >= 2 and len(set(value)) > 8:  # not YOUR_API_KEY_GOES_HERE
            yield Finding(*match.span(group), "keys")


def _emails(text: str) -> Iterator[Finding]:
    for domain in _EMAIL_DOMAIN.finditer(text):
        if name := _EMAIL_NAME.search(text, max(domain.start() - 64, 0), domain.start()):
            yield Finding(name.start(), domain.end(), "emails")


def _numbers(text: str) -> Iterator[Finding]:
    for match in _CARD.finditer(text):
        if _ISSUED.fullmatch(digits := re.sub(r"\D", "", match[0])) and _passes_luhn(digits):
            yield Finding(*match.span(), "cards")
    for match in _IBAN.finditer(text):
        # A word in capitals after it may look like one more group.
        if iban := next(filter(_is_iban, (match[0], match[0].rpartition(" ")[0])), None):
            yield Finding(match.start(), match.start() + len(iban), "accounts")
    yield from (Finding(*match.span(1), "accounts") for match in _NAMED_ACCOUNT.finditer(text))
    for match in _PHONE.finditer(text):
        if not re.fullmatch(r"\+[0-9]+\.[0-9]+|\+[0-9]+0{6}", match[0]):  # a sum, not a number to dial
            yield Finding(*match.span(), "phones")
    yield from (Finding(*match.span(1), "phones") for match in _NAMED_PHONE.finditer(text))


def _passes_luhn(digits: str) -> bool:
    return sum(sum(divmod(int(digit) * (1 + place % 2), 10)) for place, digit in enumerate(reversed(digits))) % 10 == 0


def _is_iban(written: str) -> bool:
    plain = written.replace(" ", "")
    return len(plain) >= 15 and int("".join(str(int(sign, 36)) for sign in plain[4:] + plain[:4])) % 97 == 1
