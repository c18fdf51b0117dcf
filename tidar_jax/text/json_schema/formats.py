"""The string formats of JSON Schema and pydantic. Any other format is only an annotation.

Each pattern allows only what both the standard and pydantic accept: for example, no leap second and
no 30 February.
"""

import functools
import ipaddress
import re
import zoneinfo
from collections.abc import Callable
from typing import Any

HEX = "[0-9a-fA-F]"
YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
DATE = rf"(?:{YEAR}-(?:{DAY})|(?:\d\d{FOURTH}|{FOURTH}00)-02-29)"
MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
LOCAL_TIME = rf"{MINUTE}:[0-5]\d(?:\.\d+)?"
TIME = f"{LOCAL_TIME}(?:[zZ]|[+-]{MINUTE})"
COUNT = r"\d{1,6}"
"""More years or hours would overflow pydantic's durations."""
SECONDS = r"\d{1,8}S"
CLOCK_SPAN = f"T(?:{COUNT}H(?:{COUNT}M(?:{SECONDS})?)?|{COUNT}M(?:{SECONDS})?|{SECONDS})"
CALENDAR_SPAN = f"(?:{COUNT}Y(?:{COUNT}M(?:{COUNT}D)?)?|{COUNT}M(?:{COUNT}D)?|{COUNT}D)"

OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
IPV4 = rf"{OCTET}(?:\.{OCTET}){{3}}"


def _groups(maximum: int, minimum: int = 0) -> str:
    """A regex for `minimum` to `maximum` colon-separated groups of an IPv6 address."""
    some = f"{HEX}{{1,4}}(?::{HEX}{{1,4}}){{{max(minimum - 1, 0)},{maximum - 1}}}"
    return "" if not maximum else some if minimum else f"(?:{some})?"


IPV6 = "|".join([_groups(8, 8), *(f"{_groups(n, n)}::{_groups(7 - n)}" for n in range(8))])
IPV4_PREFIX, IPV6_PREFIX = (
    rf"{IPV4}/(?:3[0-2]|[12]?\d)",
    rf"(?:{IPV6})/(?:12[0-8]|1[01]\d|[1-9]?\d)",
)

LABEL_END = "(?:[a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
SUBDOMAIN = rf"(?:[a-zA-Z0-9]{LABEL_END}\.)"
HOSTNAME = f"{SUBDOMAIN}*[a-zA-Z0-9]{LABEL_END}"
URL_HOSTNAME = r"(?:[\w-]+\.)*[a-zA-Z_][\w-]*\.?"
"""In a web address, a last label that begins with a digit is read as part of an IP address."""
MAIL_WORD = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+"
EMAIL = rf"{MAIL_WORD}(?:\.{MAIL_WORD})*@{SUBDOMAIN}+[a-zA-Z]{{2,63}}"
PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
USER_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+;=:-]|%{HEX}{{2}})"
PATH_CHARACTER = f"(?:[a-zA-Z0-9._~!$&'()*+,;=:@-]|%{HEX}{{2}})"
PATH = f"(?:/{PATH_CHARACTER}*)*"
QUERY = rf"(?:\?(?:{PATH_CHARACTER}|[/?])*)?(?:#(?:{PATH_CHARACTER}|[/?])*)?"
HOST = rf"(?:{URL_HOSTNAME}|{IPV4}|\[(?:{IPV6})\])(?::{PORT})?"
SCHEME = "[a-zA-Z][a-zA-Z0-9+.-]*"
FILE_URL = f"file:///{PATH_CHARACTER}*{PATH}"
OTHER_SCHEME = "(?:[a-egi-vx-z]|[fh][a-su-z]|w[a-rt-z])[a-z0-9+.-]*"
"""Any scheme that does not start like http, ws or ftp, which require a valid host name."""
OTHER_URI = rf"{OTHER_SCHEME}:(?:(?:/|///)?{PATH_CHARACTER}+|//[\w.~-]+(?::{PORT})?){PATH}{QUERY}"


def url(schemes: str = SCHEME, *, many_hosts: bool = False) -> str:
    hosts = f"{HOST}(?:,{HOST})*" if many_hosts else HOST
    return f"(?:{schemes})://(?:{USER_CHARACTER}+@)?{hosts}{PATH}{QUERY}"


def _uuid(version: str, variant: str) -> str:
    return f"{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}"


def _base64(digit: str) -> str:
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_UNANCHORED = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}[tT]{TIME}",
    "duration": f"P(?:{CALENDAR_SPAN}(?:{CLOCK_SPAN})?|{CLOCK_SPAN}|{COUNT}W)",
    "hostname": HOSTNAME,
    "email": EMAIL,
    "name-email": rf"{EMAIL}|\w+(?: \w+)* <{EMAIL}>",
    "uri": f"{url()}|{OTHER_URI}",
    "multi-host-uri": url(many_hosts=True),
    "ipv4": IPV4,
    "ipv6": IPV6,
    "ipvanyaddress": f"{IPV4}|{IPV6}",
    **{f"ipv4{kind}": IPV4_PREFIX for kind in ("interface", "network")},
    **{f"ipv6{kind}": IPV6_PREFIX for kind in ("interface", "network")},
    **{f"ipvany{kind}": f"{IPV4_PREFIX}|{IPV6_PREFIX}" for kind in ("interface", "network")},
    "uuid": _uuid(HEX, HEX),
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "base64": _base64("[A-Za-z0-9+/]"),
    "base64url": _base64("[A-Za-z0-9_-]"),
    "fraction": r"-?\d+(?:/[1-9]\d*|\.\d+)?",
}
PATTERNS = {name: f"^(?:{pattern})$" for name, pattern in _UNANCHORED.items()}
MAX_LENGTHS = {"hostname": 253, "email": 254, "name-email": 254}


@functools.cache
def _time_zones() -> set[str]:
    return zoneinfo.available_timezones()


def _time_zone(name: str) -> None:
    if name not in _time_zones():
        raise ValueError("there is no such time zone")


CHECKS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("ipv4network", "ipv6network", "ipvanynetwork"), ipaddress.ip_network),
    "regex": re.compile,
    "zoneinfo": _time_zone,
}
"""Checks that a pattern cannot express. Each raises on a string that is not in its format."""
