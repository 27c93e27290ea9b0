"""What the connector tells operators: where prompt tokens came from, and its log."""

import logging
import re

from kvstore.integrations.vllm import logs
from support.servers import wait_until
from support.vllm_scheduler import prompt


def test_each_request_counts_once_by_where_its_tokens_were(patient, service, monkeypatch):
    monkeypatch.setattr("kvstore.integrations.vllm.prefix_cache._STEP_SECONDS", 3600)
    engine = patient(service, ranks=2)
    engine.hit(prompt(150), cache_salt="a")
    engine.hit(prompt(70), cache_salt="a")
    engine.forget_device()
    service.admin.clear(None, ["host"])
    assert engine.hint(service, prompt(33), salt="a", timeout=60).num_tokens == 32
    request = engine.add(prompt(150), 30, cache_salt="a")
    wait_until(lambda: engine.step() or request.num_output_tokens)
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, 0)
    engine.run()
    engine.hit(prompt(1))  # Once this has been reported, so has all before it.

    def reported():
        return {k: v for k, v in service.status()["savings"]["prompt_tokens"].items() if v}

    wait_until(lambda: reported().get("computed", 0) >= 163)
    assert reported() == {"device": 32, "host": 64, "remote": 112, "computed": 150 + 6 + 6 + 1}
    assert service.status()["savings"]["saved_seconds"]["device"] > 0


def test_a_line_has_a_time_and_a_level_and_is_never_written_twice(monkeypatch, capsys):
    ours, lines = logging.getLogger("kvstore"), []
    users = logging.Handler()
    users.emit = lambda record: lines.append(record.getMessage())
    for name in ("", "vllm", *logs._PACKAGES):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
        monkeypatch.setattr(logging.getLogger(name), "level", logging.getLogger(name).level)
    logs.log_as_vllm_does()
    logs.log_as_vllm_does()
    ours.getChild("engine").warning("first %d", 1)
    logging.getLogger("vllm").addHandler(users)
    ours.getChild("engine").warning("second")
    logging.getLogger().addHandler(users)
    ours.getChild("engine").warning("third")
    assert re.fullmatch(r"WARNING [-\d]+ [:\d]+ kvstore: first 1\n", capsys.readouterr().err)
    assert lines == ["kvstore: second", "third"]
