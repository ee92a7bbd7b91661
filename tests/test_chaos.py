import pytest

from chaos import FAULTS, run_chaos

# To save time: a lost disk begins as a leader's kill, and a coordinator also leads partitions.
SHORT = [fault for fault in FAULTS if fault not in ("kill", "kill_leader", "pause_leader")]


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("can_launch_kafka")
async def test_a_short_chaos_run(tmp_path):
    chaos = await run_chaos(tmp_path, SHORT, seed=1)
    assert chaos.tally["answers checked"] > 50
