"""Formatting scores, durations and user-supplied text for tables."""

import math

_SCORE_TITLES = {
    "apls": "APLS",
    "topo_precision": "TOPO P",
    "topo_recall": "TOPO R",
    "topo_f1": "TOPO F1",
    "junction_f1": "Junction F1",
    "geo_precision": "GEO P",
    "geo_recall": "GEO R",
    "geo_f1": "GEO F1",
}


def get_score_title(name: str) -> str:
    """Return the column heading for the score `name`."""
    return _SCORE_TITLES.get(name, name.partition(".")[2])


def format_percent(score: float | None, digits: int = 2) -> str:
    """Format `score`, in 0..1, as a percentage; None and NaN become a dash."""
    return "-" if score is None or math.isnan(score) else f"{100 * score:.{digits}f}"


def format_duration(seconds: float | None) -> str:
    """Format `seconds` in the largest of h, min and s that gives a value of at least 2."""
    if seconds is None or math.isnan(seconds):
        return "-"
    unit_s, unit = (3600, "h") if seconds >= 7200 else (60, "min") if seconds >= 120 else (1, "s")
    return f"{seconds / unit_s:.1f} {unit}"


def sanitize_text(value: object) -> str:
    """Convert `value` to one line, replacing non-printable characters such as terminal escapes with ``?``."""
    text = str(value).replace("\n", " ")
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
