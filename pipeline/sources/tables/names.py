"""What the name of a column says of it."""

import re
from functools import lru_cache

_remembered = lru_cache(maxsize=4096)  # every file of a folder has the same names


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_UNIT = r"([ _]?[(\[].*|[ _](s|ms|us|ns|sec|seconds|min|h|utc))?"
_TIME = _pattern(rf"(date|_?time|date[ _]?time|time[ _]?stamp){_UNIT}")
_LABEL = _pattern(r"label|class|id|.+[ _]id|index|__index_level_\d+__|unnamed: 0|record|rec[ _]?n(o|br|um)")
# These name a label before the first feature, and could be a measurement after it. T is a temperature.
_LEADING_LABEL = _pattern(
    rf"|(?-i:t){_UNIT}|sample|frame|name|row|step|epoch|year|month|day|hour|minute|#|no\."
)
_TIME_WORD = _pattern(
    r"time|date|datetime|timestamp|stamp|epoch|unix(time)?|utc|ts|dt|at|start|begin|end|stop"
    r"|(uhr)?zeit|datum|fecha|hora|heure|hhmm|yyyymmdd\w*"
)
_COUNTER_WORD = _pattern(
    r"n|no|nr|num(ber|mer)?|count(er)?|cnt|rec(ord)?|row|line|idx|index|scan|sweep|seq(uence)?|sample"
    r"|packet|entry|tick|lfd"
)

UNNAMED = _pattern(r"|__index_level_\d+__|unnamed: 0")
END = _pattern(r"(.*[\W_])?(end|stop|to|until|bis|ende)([\W_].*|time|date)?")
DATE_PARTS = {
    "year": _pattern(r"year|yyyy|yy|yr|jahr"),
    "month": _pattern(r"month|mnth|mon|mo|mm|monat"),
    "day": _pattern(r"day|dd|dy|tag"),
    "day of year": _pattern(r"doy|jday|day[ _]?of[ _]?year|julian[ _]?day|day"),
    "hour": _pattern(r"hour|hh|hr|stunde|hhmm|hour[ _]?(minute|ending|beginning)"),
    "minute": _pattern(r"minute|min|mm|mn|mi"),
    "second": _pattern(r"seconds?|sec|ss"),
}

# Of a long table.
SENSOR = _pattern(
    r"_?(sensor|tag|channel|device|station|metric|variable|parameter|series|signal|meter|node|name|machine"
    r"|entity|field|measurement|host|instance|topic|asset|logger|probe|turbine|tags)([ _]?(id|name|no|key))?"
)
VALUE = _pattern(r"_?value|val|reading")
UNITS = _pattern(r"units?|uom|unit[ _]of[ _]measure(ment)?")
ABOUT_A_READING = _pattern(r"quality|status|flags?|qc|lat(itude)?|lon(gitude)?|elev(ation)?|altitude")


@_remembered
def is_time_name(name: str) -> bool:
    return bool(_TIME.fullmatch(name) or re.fullmatch(f"t{_UNIT}", name))


def words(name: str) -> set[str]:
    """In lower case. Capitals begin words too."""
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@_remembered
def hints_at_time(name: str) -> bool:
    """Whether it may name a time, if its values agree. So may the duration of something."""
    return is_time_name(name) or any(map(_TIME_WORD.fullmatch, words(name)))


@_remembered
def hints_at_counter(name: str) -> bool:
    return "#" in name or any(map(_COUNTER_WORD.fullmatch, words(name)))


@_remembered
def is_label_name(name: str, leading: bool) -> bool:
    """Whether a column of numbers says when or which, rather than how much."""
    return any(each.fullmatch(name) for each in (_TIME, _LABEL, *[_LEADING_LABEL] * leading))
