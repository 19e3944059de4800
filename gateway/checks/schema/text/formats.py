"""String formats as patterns. Each admits only what the validator accepts, and all the usual spellings."""

_HEX = "[0-9a-fA-F]"
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_DATE = (
    r"(\d{4}-((0[13578]|1[02])-(0[1-9]|[12]\d|3[01])|(0[469]|11)-(0[1-9]|[12]\d|30)|02-(0[1-9]|1\d|2[0-8]))"
    rf"|{_LEAP_YEAR}-02-29)"
)
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_MINUTE})"
_CLOCK_SPAN = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DURATION = rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_CLOCK_SPAN})?|{_CLOCK_SPAN}|\d+W)"

_LABEL = "[a-zA-Z0-9]{1,30}(-[a-zA-Z0-9]{1,15}){0,2}"
_HOSTNAME = rf"{_LABEL}(\.{_LABEL}){{0,5}}"
_EMAIL = rf"[\w%+'-]{{1,30}}(\.[\w%+'-]{{1,16}}){{0,2}}@{_HOSTNAME}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_GROUP = f"{_HEX}{{1,4}}"


def _groups(least: int, most: int) -> str:
    return f"{_GROUP}(:{_GROUP}){{{least - 1},{most - 1}}}"


_SHORTENED = (f"{_groups(before, before)}::({_groups(1, 7 - before)})?" for before in range(1, 7))
_IPV6 = "|".join([_groups(8, 8), f"::({_groups(1, 7)})?", *_SHORTENED, f"{_groups(7, 7)}::"])


def _uri_character(more: str) -> str:
    return rf"([\w.~!$&'()*+,;={more}-]|%{_HEX}{{2}})"


_AUTHORITY = rf"//({_uri_character(':')}+@)?{_uri_character('')}*(:\d{{1,5}})?(/{_uri_character(':@/')}*)?"
_PATH = f"{_uri_character(':@')}{_uri_character(':@/')}*"
_SUFFIX = rf"(\?{_uri_character(':@/?')}*)?(#{_uri_character(':@/?')}*)?"
_URI = f"[a-zA-Z][a-zA-Z0-9+.-]*:({_AUTHORITY}|/?{_PATH}){_SUFFIX}"
_RELATIVE = f"({_AUTHORITY}|/({_PATH})?|{_uri_character('@')}+(/{_uri_character(':@/')}*)?)?{_SUFFIX}"
_POINTER = "(/([^/~]|~[01])*)*"

# No draft defines these, but pydantic writes them for UUID4 and its kin, and checks the version.
UUIDS = {
    f"uuid{version}": f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}"
    for version in range(1, 9)
}
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": _DURATION,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    **UUIDS,
    "email": _EMAIL,
    "hostname": _HOSTNAME,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "uri": _URI,
    "uri-reference": f"{_URI}|{_RELATIVE}",
    "json-pointer": _POINTER,
    "relative-json-pointer": rf"(0|[1-9]\d{{0,8}})(#|{_POINTER})",
}
PATTERNS = {name: f"^({body})$" for name, body in _FORMATS.items()}
# The backend has rules for these, though its dates include 31 February.
BUILT_IN = {"date", "time", "date-time", "uuid"}
# Any other format is an annotation.
VERIFIED = {*PATTERNS, "idn-email", "idn-hostname", "iri", "iri-reference", "regex", "uri-template"}
