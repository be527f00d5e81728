from tests.faults.helpers import run_module


def test_a_kill_at_any_step_of_a_write_loses_nothing_finished(tmp_path):
    run_module("killed", tmp_path)
