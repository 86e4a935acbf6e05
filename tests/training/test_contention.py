"""Agents that slow each other are left out, and no others."""

from cloud_agents.scheduler.roster import Roster
from cloud_agents.training.contention import RETRY_ROUNDS, TRIAL_ROUNDS, Contention
from cloud_agents.training.results import Share

COMPUTE = 4


def rounds(agents, transfers, count=30):
    """Return how many equal agents worked in each round. `transfers` gets that and the step."""
    roster, working = Roster("jobs", 15, None), []
    for name in range(agents):
        roster.member(str(name), 0).ready = True
    contention = Contention(roster)
    for step in range(count):
        members = [each for each in roster.available() if each.id not in roster.left_out]
        working.append(n := len(members))
        for member in members:
            member.speed.fetch.value = transfers(n, step)
        shares = [Share(each.id, "gradient_computation", 1, 1 / n, COMPUTE / n) for each in members]
        contention.on_round(step, shares, COMPUTE / n + transfers(n, step))
    return working


def test_on_one_shared_link_the_run_keeps_the_number_of_agents_that_is_fastest():
    fastest = min(range(1, 7), key=lambda n: COMPUTE / n + 1.1 * n)
    assert rounds(6, lambda n, _: 1.1 * n)[-1] == fastest == 2


def test_on_links_of_their_own_all_come_back_after_one_trial():
    working = rounds(4, lambda *_: 4)
    assert (working.count(3), working.count(4)) == (TRIAL_ROUNDS, 30 - TRIAL_ROUNDS)


def test_no_trial_is_made_where_it_could_not_gain():
    assert set(rounds(2, lambda *_: 2)) == {2}


def test_all_come_back_to_a_link_that_has_become_fast():
    working = rounds(4, lambda n, step: 1.1 * n if step < 30 else 0, RETRY_ROUNDS + 30)
    assert (working[29], working[-30:]) == (2, [4] * 30)
