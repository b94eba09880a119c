from pgcidl import _console


def test_progress_in_a_log_file_states_the_time_remaining(monkeypatch):
    lines, clock = [], iter([0, 1, 60])
    monkeypatch.setattr(_console.log, "info", lines.append)
    monkeypatch.setattr(_console, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    with _console.progress("Encoding", 8) as advance:
        advance(1)
        advance(1)
    assert lines == ["Encoding: 25%, 0:03:00 remaining"]
