"""A finding of `kvstore doctor`."""

Check = dict[str, str]


def result(name: str, finding: str, advice: str = "", level: str = "warning") -> Check:
    """Without advice, its level is "ok"."""
    return {"name": name, "level": level if advice else "ok", "finding": finding, "advice": advice}
