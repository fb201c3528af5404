"""What the name of a column says of it."""

import re


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE)


_UNIT = r"([ _]?[(\[].*|[ _](s|ms|us|ns|sec|seconds|min|h|utc))?"
_TIME = _pattern(rf"(date|_?time|date[ _]?time|time[ _]?stamp){_UNIT}")
_LABEL = _pattern(r"label|class|id|.+[ _]id|index|__index_level_\d+__|unnamed: 0|record|rec[ _]?n(o|br|um)")
# These name a label before the first feature, and could be a measurement after it. T is a temperature.
_LEADING_LABEL = _pattern(
    rf"|(?-i:t){_UNIT}|sample|frame|name|row|step|epoch|year|month|day|hour|minute|#|no\."
)
_TIME_WORDS = {
    "time",
    "date",
    "datetime",
    "timestamp",
    "stamp",
    "epoch",
    "unix",
    "unixtime",
    "utc",
    "ts",
    "dt",
    "at",
}
_TIME_WORDS |= {"start", "begin", "end", "stop", "zeit", "uhrzeit", "datum", "fecha", "hora", "heure", "hhmm"}

UNNAMED = _pattern(r"|__index_level_\d+__|unnamed: 0")
END = _pattern(r"(.*[\W_])?(end|stop|to|until|bis|ende)([\W_].*|time|date)?")
COUNTER = _pattern(
    r"((record|scan|row|line|seq(uence)?|sample)[ _]?)?(counter|number|no\.?|nr\.?|#)|scan|line|seq"
)
DATE_PARTS = {
    "year": _pattern(r"year|yyyy|yy|yr|jahr"),
    "month": _pattern(r"month|mnth|mon|mo|mm|monat"),
    "day": _pattern(r"day|dd|dy|tag"),
    "day of year": _pattern(r"doy|jday|day[ _]?of[ _]?year|julian[ _]?day|day"),
    "hour": _pattern(r"hour|hh|hr|stunde|hhmm|hour[ _]?minute"),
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


def is_time_name(name: str) -> bool:
    return bool(_TIME.fullmatch(name) or re.fullmatch(f"t{_UNIT}", name))


def words(name: str) -> set[str]:
    """In lower case. Capitals begin words too."""
    return set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def hints_at_time(name: str) -> bool:
    """Whether it may name a time, if its values agree. So may the duration of something."""
    return is_time_name(name) or bool(words(name) & _TIME_WORDS)


def is_label_name(name: str, leading: bool) -> bool:
    """Whether a column of numbers says when or which, rather than how much."""
    return bool(
        (leading and _LEADING_LABEL.fullmatch(name)) or _TIME.fullmatch(name) or _LABEL.fullmatch(name)
    )
