"""A journal's figures, each beside its target."""

from collections import Counter

from soak.plan import DISK_BYTES, LATE_SECONDS, MEMORY_SLACK, RESUME_SECONDS, ROUTER_GRACE
from soak.usage import leaks

_READS = ("remote", "remote_split", "disk", "disk_large", "host", "device", "grpc")


def summarize(plan, journal, seconds):
    calls = sorted(_overruns(journal), key=lambda call: -call["over"])
    late = [call for call in calls if call["over"] > LATE_SECONDS]
    resumes = sorted(journal.resumes, key=lambda resume: -resume[1])
    stalls = [woke - due for due, woke in journal.stalls]
    counts, growth = journal.counts, journal.growth
    splits = [split for split in journal.splits if not _in_the_gap(journal, split)]
    report = {
        "seed": plan.seed,
        "seconds": round(seconds, 1),
        "reads": journal.reads,
        "reads_by_tier": {tier: counts[tier] for tier in _READS},
        "faults": len(journal.faults),
        "faults_by_kind": dict(sorted(Counter(name for name, _ in journal.faults).items())),
        "effects": dict(journal.effects),
        "wrong_blocks": len(journal.wrong),
        "wrong_examples": journal.wrong[:5],
        "hangs": len(journal.hangs),
        "hang_examples": journal.hangs[:5],
        "bystander_checks": counts["bystander_checks"],
        "losses": len(journal.losses),
        "loss_examples": journal.losses[:10],
        "votes": counts["votes"],
        "agreed_hits": counts["agreed_hits"],
        "splits": len(splits),
        "splits_in_the_gap": len(journal.splits) - len(splits),
        "split_examples": [
            f"{split.hits} in {_fault_at(journal, split.ended)}" for split in splits[:5]
        ],
        "calls": counts["calls"],
        "router_calls": {kind: counts[f"router_{kind}"] for kind in ("answered", "refused")},
        "late_calls": len(late),
        "worst_overrun": calls[0]["over"] if calls else 0,
        "worst_calls": calls[: min(max(len(late), 3), 20)],
        "worst_stall": round(max(stalls, default=0), 3),
        "long_stalls": sum(stall > LATE_SECONDS for stall in stalls),
        "median_resume": round(resumes[len(resumes) // 2][1], 2) if resumes else 0,
        "worst_resume": round(resumes[0][1], 2) if resumes else 0,
        "worst_resumes": [(fault, round(took, 2)) for fault, took in resumes[:3]],
        "most_on_disk": journal.most_on_disk,
        "pins": dict(journal.pins),
        "growth": {
            kind: max((each[kind] for each in growth.values()), default=0)
            for kind in ("threads", "descriptors", "arenas", "memory")
        },
        "memory_gained": {name: each["memory"] >> 20 for name, each in growth.items()},
        "leaks": leaks(growth),
        "errors": journal.errors[:10],
    }
    return report | {"missed": [name for name, *_, met in _rows(plan, report) if not met]}


def render(plan, report):
    lines = [f"Seed {report['seed']}, {report['seconds']} s", ""]
    for name, figure, target, met in _rows(plan, report):
        lines.append(f"{name:30} {figure:>12}   {target:22} {'' if met else 'MISSED'}".rstrip())
    lines += [
        "",
        f"Reads by tier: {_listed(report['reads_by_tier'])}",
        f"Calls timed: {report['calls']:,}. Router requests: {_listed(report['router_calls'])}",
        f"Ranks' votes: {report['votes']:,}, with {report['agreed_hits']:,} hits."
        f" {report['splits_in_the_gap']} split as their service died or froze.",
        f"Hits and saves that the bystander was owed: {report['bystander_checks']:,}",
        f"Faults: {_listed(report['faults_by_kind'])}",
        f"Their effects: {_listed(report['effects'])}",
        f"MiB gained: {_listed(dict(Counter(report['memory_gained']).most_common(4)))}",
        f"Hits resumed after a median of {report['median_resume']} s. The slowest:",
        *(f"  {took} s after {fault}" for fault, took in report["worst_resumes"]),
        f"The machine's longest stall was {report['worst_stall'] * 1000:.0f} ms, and"
        f" {report['long_stalls']} were over {LATE_SECONDS * 1000:.0f} ms. The latest calls:",
        *(
            f"  {call['over'] * 1000:.0f} ms: {call['call']} of {call['worker']}, in"
            f" {call['fault']}, while the machine stalled for {call['stalled'] * 1000:.0f} ms"
            for call in report["worst_calls"]
        ),
        *(f"Wrong bytes: {example}" for example in report["wrong_examples"]),
        *(f"Hangs: {example}" for example in report["hang_examples"]),
        *(f"Lost: {example}" for example in report["loss_examples"]),
        *(f"Ranks disagree: {example}" for example in report["split_examples"]),
        *(f"Still held: {name}, {count}" for name, count in report["pins"].items()),
        *report["leaks"],
        *report["errors"],
    ]
    return "\n".join(lines)


def _rows(plan, report):
    def at_least(name, figure, target):
        return name, f"{figure:,}", f"at least {target:,}", figure >= target

    def at_most(name, figure, target=0, unit="", scale=1):
        limit = f"at most {target * scale:g}{unit}" if target else "0"
        return name, f"{round(figure * scale, 2):g}{unit}", limit, figure <= target

    growth = report["growth"]
    return [
        at_least("block reads", report["reads"], plan.reads),
        at_least("faults", report["faults"], plan.faults),
        at_most("wrong blocks", report["wrong_blocks"]),
        at_most("hangs", report["hangs"]),
        at_most("losses to a neighbour", report["losses"]),
        at_most("ranks that disagree", report["splits"]),
        at_most("errors", len(report["errors"])),
        at_most("time past a deadline", report["worst_overrun"], LATE_SECONDS, " ms", 1000),
        at_most("time until hits resume", report["worst_resume"], RESUME_SECONDS, " s"),
        at_most("size of a disk", report["most_on_disk"], DISK_BYTES, " MiB", 2**-20),
        at_most("pins left", sum(report["pins"].values())),
        at_most("threads gained", growth["threads"]),
        at_most("file descriptors gained", growth["descriptors"]),
        at_most("arenas gained", growth["arenas"]),
        at_most("memory gained", growth["memory"], MEMORY_SLACK, " MiB", 2**-20),
    ]


def _overlaps(spells, process, call):
    spans = (spell[1:] for spell in spells if spell[0] == process)
    return any(start < call.ended and call.started < end for start, end in spans)


def _fault_at(journal, moment):
    begun = [name for name, started in journal.faults if started < moment]
    return begun[-1] if begun else "the warm-up"


def _in_the_gap(journal, split):
    """If the service dies or freezes between two replies, one rank gets the hit and the other 0."""
    return 0 in split.hits and _overlaps(journal.pauses + journal.kills, split.service, split)


def _overruns(journal):
    def was_paused(name, call):
        return _overlaps(journal.pauses, name, call)

    for call in journal.overruns.values():
        if was_paused(call.worker, call):
            continue
        due = call.due + (ROUTER_GRACE if was_paused(call.service, call) else 0)
        if call.ended > due:
            overlaps = (min(woke, call.ended) - max(at, due) for at, woke in journal.stalls)
            yield {
                "over": round(call.ended - due, 4),
                "call": call.call,
                "worker": call.worker,
                "fault": _fault_at(journal, call.ended),
                "stalled": round(max([0, *overlaps]), 3),
            }


def _listed(counts):
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())
